#pragma once

#include <deque>
#include <utility>
#include <vector>

#include <zerocore/device/compute_device.hpp>
#include <zerocore/kernels/cuda/cuda_handles.hpp>

namespace zerocore::detail {

/// Numbered points in the work of streams. An event is recorded again only once it is known to be reached, so a
/// wait never captures a later point than the one it names.
class CudaEvents {
 public:
  /// Each event must come after the one before it, as it does on one stream.
  EventId record(cudaStream_t stream) {
    if (spare_.empty() && !pending_.empty() && !capturing_) reached(reached_ + 1);
    // Doubling them keeps a host that is far ahead from asking about one event at each call.
    for (std::size_t more = spare_.empty() ? pending_.size() + 1 : 0; more > 0; --more) spare_.push_back(make_event());
    check_cuda(cudaEventRecord(spare_.back().get(), stream), "recording an event");
    pending_.push_back(std::move(spare_.back()));
    spare_.pop_back();
    return latest();
  }

  void make_wait(cudaStream_t waiting, EventId id) const {
    if (id <= reached_) return;
    check_cuda(cudaStreamWaitEvent(waiting, event(id), cudaEventWaitDefault), "ordering two streams");
  }

  bool reached(EventId id) {
    if (id <= reached_) return true;
    if (!has_happened(event(id))) return false;
    recycle_until(id);
    return true;
  }

  /// An event that a capture has recorded cannot be asked about, or waited for outside it.
  void set_capturing(bool capturing) {
    if (std::exchange(capturing_, capturing)) recycle_until(latest());
  }

  [[nodiscard]] EventId latest() const { return reached_ + pending_.size(); }

 private:
  [[nodiscard]] cudaEvent_t event(EventId id) const { return pending_[id - reached_ - 1].get(); }

  void recycle_until(EventId id) {
    for (; reached_ < id; ++reached_) {
      spare_.push_back(std::move(pending_.front()));
      pending_.pop_front();
    }
  }

  bool capturing_ = false;
  EventId reached_ = 0;
  std::deque<CudaEvent> pending_;
  std::vector<CudaEvent> spare_;
};

}  // namespace zerocore::detail
