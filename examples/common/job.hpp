#pragma once

#include <functional>

namespace example {

/// This process's place among the ranks of `MPI_COMM_WORLD`.
struct Job {
  int rank = 0;
  int ranks = 1;

  /// Whether this is the one rank that prints and keeps the log.
  [[nodiscard]] bool leads() const { return rank == 0; }

  /// The mean of all ranks' values. Every rank must call it.
  [[nodiscard]] double mean(double value) const;
};

/// Runs `body` with MPI initialised and returns the exit status. An exception on any rank ends them all, and one
/// that all of them throw is printed once.
int run_job(const std::function<void(const Job&)>& body);

}  // namespace example
