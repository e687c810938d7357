#pragma once

#include <zerocore/mpi.hpp>

#include "support/doctest.hpp"

namespace harness {

/// All the processes. The first call starts MPI.
inline zerocore::MpiComm world(int thread_level = MPI_THREAD_MULTIPLE) {
  if (!zerocore::detail::mpi_running()) {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, thread_level, &provided);
    REQUIRE(provided == thread_level);
  }
  return {};
}

}  // namespace harness
