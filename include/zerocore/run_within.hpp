#pragma once

#include <algorithm>
#include <future>
#include <system_error>
#include <thread>
#include <utility>

#include <zerocore/deadline.hpp>

namespace zerocore::detail {

/// For clean-up that has no deadline of its own. cudaFree, ncclCommAbort and ncclCommDestroy can each wait for every
/// kernel on the GPU, and so for ever behind one that waits for a dead rank. Work that is late goes on by itself, so it
/// must own all that it uses. It runs on a new thread, whose current GPU is 0.
template <class Work>
void run_within(Seconds timeout, const Work& work) noexcept {
  std::promise<void> done;
  const std::future<void> waiting = done.get_future();
  try {
    std::thread thread([work, done = std::move(done)]() mutable {
      work();
      done.set_value();
    });
    waiting.wait_for(std::min<Seconds>(timeout, std::chrono::hours(24))) == std::future_status::ready ? thread.join()
                                                                                                      : thread.detach();
  } catch (const std::system_error&) {
    work();  // The process has run out of threads.
  }
}

}  // namespace zerocore::detail
