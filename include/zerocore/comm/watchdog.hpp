#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include <zerocore/deadline.hpp>

namespace zerocore::detail {

/// Counts transfers as they start and end, and tells a thread when none has ended for too long. Its lock is never held
/// during a call to anything else, so nothing that blocks elsewhere can delay that.
class Watchdog {
 public:
  void note_start() {
    const std::scoped_lock lock(mutex_);
    if (started_++ == ended_) last_progress_ = Clock::now();
  }

  /// `ended` counts all so far.
  void note_ends(std::uint64_t ended) {
    const std::scoped_lock lock(mutex_);
    if (ended <= ended_) return;
    ended_ = ended;
    last_progress_ = Clock::now();
  }

  [[nodiscard]] std::uint64_t ended() const {
    const std::scoped_lock lock(mutex_);
    return ended_;
  }

  [[nodiscard]] bool is_overdue(Seconds timeout) const {
    const std::scoped_lock lock(mutex_);
    return ended_ < started_ && Clock::now() - last_progress_ > timeout;
  }

  /// Sleeps until the next look is due. Returns false once it has been stopped.
  bool next_look() {
    std::unique_lock lock(mutex_);
    return !wake_.wait_for(lock, period, [&] { return stopped_; });
  }

  void stop() {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
    wake_.notify_all();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr Seconds period{0.02};

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::uint64_t started_ = 0;
  std::uint64_t ended_ = 0;
  Clock::time_point last_progress_;
  bool stopped_ = false;
};

}  // namespace zerocore::detail
