#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

namespace zerocore::detail::libtorch {

/// Runs blocking calls on threads that are made as needed, so that none of them waits for another.
class WaitingThreads {
 public:
  static void run(std::function<void()> call) {
    static auto* const threads = new WaitingThreads;  // they outlive the statics
    const std::scoped_lock lock(threads->mutex_);
    if (threads->idle_ == threads->calls_.size()) {
      std::thread([] { threads->serve(); }).detach();
      ++threads->idle_;
    }
    threads->calls_.push_back(std::move(call));
    threads->wake_.notify_one();
  }

 private:
  [[noreturn]] void serve() {
    for (std::unique_lock lock(mutex_);; ++idle_) {
      wake_.wait(lock, [&] { return !calls_.empty(); });
      std::function<void()> call = std::move(calls_.front());
      calls_.pop_front();
      --idle_;
      lock.unlock();
      std::exchange(call, nullptr)();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> calls_;
  std::size_t idle_ = 0;
};

}  // namespace zerocore::detail::libtorch
