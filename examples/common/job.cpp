#include "common/job.hpp"

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <string>
#include <thread>

#include "common/text.hpp"

namespace example {
namespace {

/// Whether the other ranks fail too. Those that don't never call this, so the wait has to be short.
bool all_fail(MPI_Comm failures) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 2s;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(failures, &request);
  int done = 0;
  while (done == 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  }
  return done != 0;
}

void print_error(std::string line) {
  std::replace(line.begin(), line.end(), '\n', ' ');
  std::cerr << "error: " + printable(line) + "\n";
}

}  // namespace

double Job::mean(double value) const {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  return value / ranks;
}

int run_job(const std::function<void(const Job&)>& body) {
  int threading = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threading);
  Job job;
  MPI_Comm_rank(MPI_COMM_WORLD, &job.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &job.ranks);
  // A communicator of its own, so that a rank that fails can't be mistaken for one that takes part in a collective.
  MPI_Comm failures = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &failures);

  int status = EXIT_SUCCESS;
  try {
    body(job);
  } catch (const std::exception& error) {
    status = EXIT_FAILURE;
    if (!all_fail(failures)) {
      print_error((job.leads() ? "" : "on rank " + std::to_string(job.rank) + ": ") + error.what());
      MPI_Abort(MPI_COMM_WORLD, status);
    }
    if (job.leads()) print_error(error.what());
  }
  MPI_Finalize();
  return status;
}

}  // namespace example
