// Requests to stop, for a run that saves before it does.
#pragma once

#include "common/job.hpp"

namespace example {

/// From now on, SIGINT and SIGTERM are requests.
void catch_stop_signals();

/// Whether any rank has had a signal, or launch.sh has passed one on. Every rank must call it.
bool stop_requested(const Job& job);

}  // namespace example
