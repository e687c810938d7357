#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <thread>
#include <utility>

#include <zerocore/errors.hpp>
#include <zerocore/numeric/scalars.hpp>

namespace zerocore::detail {

/// A thread's id, as a number that can be changed atomically. It is neither 0 nor 1.
using ThreadId = std::uintptr_t;

inline ThreadId this_thread_id() { return bit_cast<ThreadId>(pthread_self()); }

/// While it lives, this thread's calls count as another's, which waits for them. Autograd has such threads.
class ActingFor {
 public:
  explicit ActingFor(ThreadId thread) : before_(std::exchange(principal(), thread)) {}
  ActingFor(const ActingFor&) = delete;
  ActingFor& operator=(const ActingFor&) = delete;
  ~ActingFor() { principal() = before_; }

  static ThreadId caller() { return principal() != 0 ? principal() : this_thread_id(); }

 private:
  static ThreadId& principal() {
    thread_local ThreadId thread = 0;
    return thread;
  }

  ThreadId before_;
};

/// Lets one thread at a time into an optimizer.
class ThreadGate {
 public:
  /// A call. Calls of one thread may nest.
  class Call {
   public:
    /// For a destructor, which cannot be refused.
    struct Patiently {};

    explicit Call(ThreadGate& gate) : outermost_(gate.enter(false)) {}
    Call(ThreadGate& gate, Patiently) noexcept : outermost_(gate.enter(true)) {}
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call() {
      if (outermost_ != nullptr) outermost_->leave();
    }

   private:
    ThreadGate* outermost_;
  };

  [[nodiscard]] bool was_last_called_by(ThreadId thread) const { return last_caller_ == thread; }

  /// For a thread that serves this optimizer while it waits in another. A call that comes meanwhile waits for `leave`.
  [[nodiscard]] bool try_borrow() {
    ThreadId expected = vacant;
    return occupant_.compare_exchange_strong(expected, borrowed, std::memory_order_acquire);
  }

  void leave() { occupant_.store(vacant, std::memory_order_release); }

 private:
  static constexpr ThreadId vacant = 0, borrowed = 1;

  /// Null if this thread is inside already.
  ThreadGate* enter(bool patiently) {
    const ThreadId self = this_thread_id();
    if (occupant_.load(std::memory_order_relaxed) == self) return nullptr;
    for (ThreadId found = vacant; !occupant_.compare_exchange_strong(found, self, std::memory_order_acquire);) {
      if (found != borrowed && !patiently) refuse();
      std::this_thread::yield();
      found = vacant;
    }
    last_caller_.store(ActingFor::caller(), std::memory_order_relaxed);
    return this;
  }

  [[noreturn]] ZEROCORE_DETAIL_RARE static void refuse() {
    throw UsageError(
        "two threads called one optimizer at once, and this call was not made: "
        "guard the optimizer and its handles with one mutex");
  }

  std::atomic<ThreadId> occupant_ = vacant;
  std::atomic<ThreadId> last_caller_ = this_thread_id();
};

}  // namespace zerocore::detail
