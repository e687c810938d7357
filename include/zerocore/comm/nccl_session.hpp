#pragma once

#include <nccl.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include <zerocore/comm/communicator.hpp>
#include <zerocore/device/cuda_marks.hpp>

namespace zerocore::detail {

inline void check_nccl(ncclResult_t result, const char* doing) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  throw CommError(text("NCCL failed while ", doing, ": ", ncclGetErrorString(result), ". NCCL_DEBUG=WARN tells more"));
}

/// Owns an NCCL communicator, and gives it the deadline that it lacks. A dead peer hangs every stream that waits for a
/// transfer, and so the user's own waits too, outside the library. So a thread of its own watches, and aborts.
///
/// An aborted transfer ends as if it had succeeded. The failure is noted before the abort, so `check` throws for
/// whoever has seen such a transfer end.
class NcclSession {
 public:
  /// `comm` may still be initializing, and is on `device`.
  NcclSession(ncclComm_t comm, int device) : comm_(comm), device_(device) {}
  NcclSession(const NcclSession&) = delete;
  NcclSession& operator=(const NcclSession&) = delete;

  ~NcclSession() {
    std::unique_lock lock(mutex_);
    closing_ = true;
    lock.unlock();
    wake_.notify_one();
    if (watchdog_.joinable()) watchdog_.join();
    const OnDevice current(device_);
    // A rank that unwinds must not wait for the others, which are still training.
    if (comm_ != nullptr && (std::uncaught_exceptions() > 0 || !finalize())) abort("it was shut down");
    if (comm_ != nullptr) ncclCommDestroy(comm_);
  }

  /// Waits until the communicator is ready, and starts to watch it.
  void open(Seconds timeout) {
    guarded([&] {
      timeout_ = timeout;
      settle(ncclInProgress, "connecting the ranks", timeout_);
      if (!watchdog_.joinable()) watchdog_ = std::thread([this] { watch(); });
    });
  }

  /// Queues what `calls(comm)` asks of NCCL on `stream`, as one group. It returns its first failure, if any.
  template <class Calls>
  void launch(cudaStream_t stream, const Calls& calls) {
    guarded([&] {
      check_nccl(ncclGroupStart(), "starting a transfer");
      const ncclResult_t called = calls(comm_);
      const ncclResult_t ended = ncclGroupEnd();
      check_nccl(called, "starting a transfer");
      settle(ended, "starting a transfer", timeout_);
      if (ended_ == launches_.latest()) last_progress_ = Clock::now();
      launches_.record(stream);
    });
  }

  void check() const {
    const std::scoped_lock lock(mutex_);
    if (comm_ == nullptr) throw CommError(failure_);
  }

  /// Frees this rank's streams of all transfers, for good.
  void give_up(const std::string& reason) {
    const std::scoped_lock lock(mutex_);
    const OnDevice current(device_);
    abort(reason);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr Seconds watch_period{0.02};
  /// How long a rank that leaves normally waits for the others to leave too.
  static constexpr Seconds parting_time{5};

  template <class Work>
  void guarded(const Work& work) {
    const std::scoped_lock lock(mutex_);
    if (comm_ == nullptr) throw CommError(failure_);
    const OnDevice current(device_);
    try {
      work();
    } catch (const Error& error) {
      abort(error.what());
      throw;
    }
  }

  ncclResult_t state() {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = ncclCommGetAsyncError(comm_, &state);
    return asked == ncclSuccess ? state : asked;
  }

  /// Sees a call to its end. Until then NCCL allows no other call, and has not queued its work.
  void settle(ncclResult_t result, const char* doing, Seconds timeout) {
    if (!poll_until(timeout, [&] { return result != ncclInProgress || (result = state()) != ncclInProgress; })) {
      throw CommError(
          text("NCCL timed out after ", timeout.count(), " s while ", doing, ": another rank has failed or left"));
    }
    check_nccl(result, doing);
  }

  bool finalize() noexcept {
    try {
      const Seconds patience = std::min(timeout_, parting_time);
      if (!watched() || !poll_until(patience, [&] { return launches_.reached(launches_.latest()); })) return false;
      settle(ncclCommFinalize(comm_), "shutting down", patience);
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  [[nodiscard]] bool watched() const { return timeout_ > Seconds{}; }

  void abort(const std::string& reason) {
    if (comm_ == nullptr) return;
    failure_ = reason;
    ncclCommAbort(std::exchange(comm_, nullptr));
  }

  void watch() {
    cudaSetDevice(device_);
    std::unique_lock lock(mutex_);
    while (!wake_.wait_for(lock, watch_period, [&] { return closing_ || comm_ == nullptr; })) {
      try {
        inspect();
      } catch (const Error& error) {
        abort(error.what());
      }
    }
  }

  void inspect() {
    check_nccl(state(), "transferring");
    for (; ended_ < launches_.latest() && launches_.reached(ended_ + 1); ++ended_) last_progress_ = Clock::now();
    if (ended_ == launches_.latest() || Clock::now() - last_progress_ <= timeout_) return;
    throw CommError(text("an NCCL transfer timed out after ", timeout_.count(),
                         " s: another rank or its GPU has failed or stalled, or the network has"));
  }

  mutable std::mutex mutex_;  ///< NCCL allows one thread at a time.
  std::condition_variable wake_;
  ncclComm_t comm_;  ///< Null once aborted.
  int device_;
  Seconds timeout_{};
  std::string failure_;
  CudaMarks launches_;
  Mark ended_ = 0;
  Clock::time_point last_progress_;
  bool closing_ = false;
  std::thread watchdog_;
};

}  // namespace zerocore::detail
