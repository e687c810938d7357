#pragma once

#include <deque>
#include <utility>
#include <vector>

#include <zerocore/device/compute_device.hpp>
#include <zerocore/device/cuda_handles.hpp>

namespace zerocore::detail {

/// Numbered points in the work of streams. An event is recorded again only once its mark is known to be reached, so a
/// wait never captures a later point than the one it names.
class CudaMarks {
 public:
  /// Each mark must come after the one before it, as it does on one stream.
  Mark record(cudaStream_t stream) {
    if (spare_.empty() && !pending_.empty()) reached(reached_ + 1);
    if (spare_.empty()) spare_.push_back(make_event());
    check_cuda(cudaEventRecord(spare_.back().get(), stream), "recording an event");
    pending_.push_back(std::move(spare_.back()));
    spare_.pop_back();
    return latest();
  }

  void make_wait(cudaStream_t waiting, Mark mark) const {
    if (mark <= reached_) return;
    check_cuda(cudaStreamWaitEvent(waiting, event(mark), cudaEventWaitDefault), "ordering two streams");
  }

  bool reached(Mark mark) {
    if (mark <= reached_) return true;
    const cudaError_t state = cudaEventQuery(event(mark));
    if (state == cudaErrorNotReady) return false;
    check_cuda(state, "running queued work");
    for (; reached_ < mark; ++reached_) {
      spare_.push_back(std::move(pending_.front()));
      pending_.pop_front();
    }
    return true;
  }

  [[nodiscard]] Mark latest() const { return reached_ + pending_.size(); }

 private:
  [[nodiscard]] cudaEvent_t event(Mark mark) const { return pending_[mark - reached_ - 1].get(); }

  Mark reached_ = 0;
  std::deque<CudaEvent> pending_;
  std::vector<CudaEvent> spare_;
};

}  // namespace zerocore::detail
