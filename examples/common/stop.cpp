#include "common/stop.hpp"

#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>

namespace example {
namespace {

std::atomic<bool> signalled = false;

/// launch.sh writes nothing to the leading rank's input, so any event there is its end.
bool input_has_ended() {
  pollfd input{STDIN_FILENO, POLLIN, 0};
  return std::getenv("ZEROCORE_STOP_AT_END_OF_INPUT") != nullptr && ::poll(&input, 1, 0) > 0;
}

}  // namespace

void catch_stop_signals() {
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, [](int) { signalled = true; });
}

bool stop_requested(const Job& job) { return job.mean(signalled || (job.leads() && input_has_ended()) ? 1 : 0) > 0; }

}  // namespace example
