#pragma once

#include <chrono>
#include <thread>

namespace zerocore {

/// A length of time. Any std::chrono duration converts to it.
using Seconds = std::chrono::duration<double>;

namespace detail {

/// Polls until `done()` or the timeout, and says which. It yields between polls, since ranks may outnumber cores, and
/// sleeps once the wait has proved long.
template <class Done>
bool poll_until(Seconds timeout, const Done& done) {
  using namespace std::chrono_literals;
  if (done()) return true;
  const auto start = std::chrono::steady_clock::now();
  for (Seconds waited{}; waited <= timeout; waited = std::chrono::steady_clock::now() - start) {
    waited < 200ms ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
    if (done()) return true;
  }
  return done();
}

}  // namespace detail
}  // namespace zerocore
