#pragma once

#include <vector>

#include "support/setup.hpp"

namespace harness {

/// What processes_test.cpp runs on, once MPI has started. Their ranks are MPI_COMM_WORLD's, whatever ThreadComm they
/// are given. The program defines it: on the host, or over NCCL on one GPU.
std::vector<Composition> compositions_on_processes();

}  // namespace harness
