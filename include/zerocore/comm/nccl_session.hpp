#pragma once

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <exception>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <zerocore/comm/communicator.hpp>
#include <zerocore/comm/watchdog.hpp>
#include <zerocore/kernels/cuda/cuda_events.hpp>
#include <zerocore/run_within.hpp>

namespace zerocore::detail {

inline void check_nccl(ncclResult_t result, const char* doing) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  fail<CommError>("NCCL failed while ", doing, ": ", ncclGetErrorString(result), ". NCCL_DEBUG=WARN tells more");
}

/// A communicator's place among its ranks.
struct NcclIdentity {
  int rank = 0;
  int ranks = 0;
  int device = 0;

  /// NCCL refuses to tell while `comm` is still initialising.
  static NcclIdentity of(ncclComm_t comm) {
    NcclIdentity identity;
    check_nccl(ncclCommUserRank(comm, &identity.rank), "giving this rank");
    check_nccl(ncclCommCount(comm, &identity.ranks), "counting the ranks");
    check_nccl(ncclCommCuDevice(comm, &identity.device), "giving its device");
    return identity;
  }
};

inline ncclResult_t nccl_state(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t asked = ncclCommGetAsyncError(comm, &state);
  return asked == ncclSuccess ? state : asked;
}

/// Owns an NCCL communicator and those split from it, and gives them the deadline that they lack. A dead peer hangs
/// every stream that waits for a transfer, and so the user's own waits too, outside the library.
///
/// It takes two threads. One asks CUDA and NCCL how the transfers are doing. Any CUDA call can block behind a hung
/// transfer, as when a kernel is being loaded, so the other makes none: it only keeps the deadline, and aborts.
///
/// An aborted transfer ends as if it had succeeded. The failure is noted before the abort, so `check` throws for
/// whoever has seen such a transfer end.
class NcclSession {
 public:
  /// `comm` may still be initialising. The last owner waits for its shutdown, but not for ever.
  static std::shared_ptr<NcclSession> own(ncclComm_t comm) {
    return {new NcclSession(comm), [](NcclSession* session) {
              // A rank that unwinds must not wait for the others, which are still training.
              const bool in_order = std::uncaught_exceptions() == 0;
              run_within(2 * session->time_to_clean_up(), [session, in_order] {
                session->shut_down(in_order);
                delete session;
              });
            }};
  }
  NcclSession(const NcclSession&) = delete;
  NcclSession& operator=(const NcclSession&) = delete;

  /// Waits until the communicator is ready.
  NcclIdentity identify(Seconds timeout) {
    timeout_ = timeout;
    NcclIdentity identity;
    call([&](ncclComm_t comm) {
      settle(comm, ncclInProgress, "connecting the ranks", timeout);
      identity = NcclIdentity::of(comm);
    });
    return identity;
  }

  /// Starts to watch a communicator that is ready.
  void watch(int device, Seconds timeout) {
    const std::scoped_lock lock(launching_);
    timeout_ = timeout;
    if (timekeeper_.joinable()) return;
    device_ = device;
    timekeeper_ = start_thread([this] {
      if (!watchdog_.is_overdue(timeout_)) return;
      fail<CommError>("an NCCL transfer timed out after ", timeout_.load().count(),
                      " s: another rank or its GPU has failed or stalled, or the network has");
    });
    inspector_ = start_thread([this] {
      call([&](ncclComm_t comm) {
        for (ncclComm_t each : with_groups(comm)) check_nccl(nccl_state(each), "transferring");
      });
      note_ends();
    });
  }

  /// On all ranks, each with its own group. It gives null to a rank that has none.
  ncclComm_t split(std::span<const int> ranks, int rank) {
    constexpr const char* doing = "splitting the ranks into groups";
    const OnDevice current(device_);
    ncclComm_t& made = being_made_.emplace_back();
    call([&](ncclComm_t comm) {
      const int color = ranks.empty() ? NCCL_SPLIT_NOCOLOR : ranks.front();
      const auto key = static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
      check_nccl(ncclCommSplit(comm, color, key, &made, nullptr), doing);
      settle(comm, ncclInProgress, doing, timeout_);  // The parent may be in progress whatever the call has returned.
      if (ranks.empty()) return;
      // A thread of NCCL's own may set it only after the parent is ready again.
      if (!poll_until(timeout_, [&] { return __atomic_load_n(&made, __ATOMIC_ACQUIRE) != nullptr; }))
        fail<CommError>("NCCL timed out while ", doing);
      {
        const std::scoped_lock lock(failing_);
        groups_.push_back(made);
      }
      settle(made, ncclInProgress, doing, timeout_);
    });
    return made;
  }

  /// Queues what `calls(comm)` asks of NCCL on `stream`, at once. It returns its first failure, if any. `group` is from
  /// `split`, or null for all ranks.
  template <class Calls>
  void launch(cudaStream_t stream, ncclComm_t group, const Calls& calls) {
    check();
    const std::scoped_lock lock(launching_);
    const OnDevice current(device_);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    abort_on_error([&] { check_cuda(cudaStreamIsCapturing(stream, &capture), "starting a transfer"); });
    const bool runs = capture == cudaStreamCaptureStatusNone;  // A graph is watched when it is launched.
    if (runs) watchdog_.note_start();
    call([&](ncclComm_t all) {
      ncclComm_t comm = group != nullptr ? group : all;
      check_nccl(ncclGroupStart(), "starting a transfer");
      const ncclResult_t called = calls(comm);
      const ncclResult_t ended = ncclGroupEnd();
      check_nccl(called, "starting a transfer");
      settle(comm, ended, "starting a transfer", timeout_);
    });
    if (runs) abort_on_error([&] { launches_.record(stream); });
  }

  void check() const {
    const std::scoped_lock lock(failing_);
    if (failure_) throw CommError(*failure_);
  }

  /// Frees this rank's streams of all transfers, for good. That can take seconds, so no lock is held meanwhile.
  void abort(const std::string& reason) {
    {
      const std::scoped_lock lock(failing_);
      if (failure_) return;
      failure_ = reason;
    }
    // A thread that polls NCCL leaves when it sees the failure. One that is blocked inside is freed only by the abort.
    if (poll_until(time_to_leave, [&] { return calling_.try_lock(); })) calling_.unlock();
    ncclComm_t comm = comm_.exchange(nullptr);
    if (comm == nullptr) return;
    const std::vector<ncclComm_t> all = with_groups(comm);
    {
      const std::scoped_lock lock(failing_);
      groups_.clear();
    }
    // No CUDA call comes first, since any may block behind the transfer that this frees.
    run_within(time_to_clean_up(), [all] {
      // One by one, an abort could wait for a transfer that only a later one frees.
      if (all.size() > 1) ncclGroupStart();
      for (ncclComm_t each : all) ncclCommAbort(each);
      if (all.size() > 1) ncclGroupEnd();
    });
  }

 private:
  static constexpr Seconds time_to_leave{0.5};
  /// How long a rank that leaves normally waits for its own transfers.
  static constexpr Seconds parting_time{5};

  explicit NcclSession(ncclComm_t comm) : comm_(comm) { cuda_succeeded(cudaGetDevice(&device_)); }

  [[nodiscard]] Seconds time_to_clean_up() const { return std::max(timeout_.load(), Seconds(1)); }

  void shut_down(bool in_order) {
    if (!in_order) abort("it was shut down");
    cudaSetDevice(device_);
    if (in_order && !finalize()) abort("it was shut down");
    watchdog_.stop();
    for (std::thread* thread : {&inspector_, &timekeeper_}) {
      if (thread->joinable()) thread->join();
    }
    for (ncclComm_t group : groups_) ncclCommDestroy(group);
    if (comm_ != nullptr) ncclCommDestroy(comm_);
  }

  /// The groups come first.
  [[nodiscard]] std::vector<ncclComm_t> with_groups(ncclComm_t comm) const {
    const std::scoped_lock lock(failing_);
    std::vector<ncclComm_t> all = groups_;
    all.push_back(comm);
    return all;
  }

  template <class Work>
  void abort_on_error(const Work& work) {
    try {
      work();
    } catch (const Error& error) {
      abort(error.what());
      throw;
    }
  }

  template <class Work>
  void call(const Work& work) {
    abort_on_error([&] {
      const std::scoped_lock lock(calling_);
      ncclComm_t comm = comm_;  // read first: it is null only after a failure, which `check` then sees
      check();
      work(comm);
    });
  }

  /// Sees a call to its end. Until then NCCL allows no other call, and has not queued its work.
  void settle(ncclComm_t comm, ncclResult_t result, const char* doing, Seconds timeout) const {
    const auto ended = [&] {
      check();
      return result != ncclInProgress || (result = nccl_state(comm)) != ncclInProgress;
    };
    if (!poll_until(timeout, ended)) {
      fail<CommError>("NCCL timed out after ", timeout.count(), " s while ", doing,
                      ": another rank has failed or left");
    }
    check_nccl(result, doing);
  }

  /// Says whether all transfers have ended.
  bool note_ends() {
    const std::scoped_lock lock(launching_);
    EventId ended = watchdog_.ended();
    while (ended < launches_.latest() && launches_.reached(ended + 1)) ++ended;
    watchdog_.note_ends(ended);
    return ended == launches_.latest();
  }

  bool finalize() noexcept {
    try {
      check();
      const Seconds limit = std::min(timeout_.load(), parting_time);
      if (!timekeeper_.joinable() || !poll_until(limit, [&] { return note_ends(); })) return false;
      call([&](ncclComm_t comm) {
        for (ncclComm_t each : with_groups(comm)) settle(each, ncclCommFinalize(each), "shutting down", limit);
      });
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  /// Returns once the thread has made its own calls to CUDA. It then calls `look` until that throws, and aborts.
  template <class Look>
  std::thread start_thread(Look look) {
    std::promise<void> ready;
    const std::future<void> waiting = ready.get_future();
    std::thread thread([this, look, ready = std::move(ready)]() mutable {
      cudaSetDevice(device_);
      // Otherwise its queries would break a graph that any other thread is capturing.
      cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
      cudaThreadExchangeStreamCaptureMode(&mode);
      ready.set_value();
      try {
        while (watchdog_.next_look()) look();
      } catch (const Error& error) {
        abort(error.what());
      }
    });
    waiting.wait();
    return thread;
  }

  std::atomic<ncclComm_t> comm_;  ///< Null once aborted.
  int device_ = 0;
  std::atomic<Seconds> timeout_{Seconds(60)};
  std::mutex launching_;  ///< Guards `launches_`. It is held during CUDA calls.
  CudaEvents launches_;
  std::mutex calling_;                 ///< NCCL allows one thread at a time.
  std::deque<ncclComm_t> being_made_;  ///< NCCL may write to one after its split has timed out.
  mutable std::mutex failing_;         ///< Guards the next two.
  std::vector<ncclComm_t> groups_;
  std::optional<std::string> failure_;
  Watchdog watchdog_;
  std::thread timekeeper_;
  std::thread inspector_;
};

}  // namespace zerocore::detail
