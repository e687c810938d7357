#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <future>
#include <iostream>
#include <vector>

#include "comm/mpi_rig.hpp"

// Each of these is a launch of its own: two survivors, then a victim for each point. Every victim shares a communicator
// with the survivors, who run an optimizer for each on a thread, and so wait out all the timeouts together.
// No process can reach MPI_Finalize, so CTest goes by what the survivors print.

namespace harness {
namespace {

TEST_SUITE_BEGIN("faults");

constexpr int survivors = 2;

void outlive_all(const std::vector<MPI_Comm>& trios) {
  std::vector<std::future<void>> walks;
  // Open MPI makes one communicator at a time, so each walk connects before the next, and the one that cannot is last.
  for (std::size_t i = points.size(); i-- > 0;) {
    const auto connected = std::make_shared<std::promise<void>>();
    const std::future<void> waiting = connected->get_future();
    walks.push_back(std::async(std::launch::async, [i, connected, comm = trios[i]] {
      outlive_the_victim(maker(comm), points[i], i > 0, [&](std::string_view name) {
        if (name == "while allocating") connected->set_value();
      });
    }));
    if (i > 0) waiting.wait_for(fault_timeout);
  }
  for (std::future<void>& walk : walks) walk.get();
  std::cout << "outlived every victim" << std::endl;
}

/// `fail` is given the id of a survivor's process.
void run_with_fate(const std::function<void(pid_t)>& fail) {
  alarm(120);  // The launcher has been told to end no process, so none may wait for ever.
  const int rank = world().rank();
  REQUIRE(world().size() == survivors + std::ssize(points));
  pid_t survivor = getpid();
  MPI_Bcast(&survivor, sizeof(survivor), MPI_BYTE, 0, MPI_COMM_WORLD);
  std::vector<MPI_Comm> trios(points.size());
  for (std::size_t i = 0; i < points.size(); ++i) {
    const bool member = rank < survivors || rank == survivors + static_cast<int>(i);
    MPI_Comm_split(MPI_COMM_WORLD, member ? 0 : MPI_UNDEFINED, rank < survivors ? 2 * rank : victim, &trios[i]);
  }
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank < survivors) return outlive_all(trios);

  const auto own = static_cast<std::size_t>(rank - survivors);
  try {
    walk_through_a_step(maker(trios[own]), std::chrono::seconds(60), [&](std::string_view name) {
      if (name == points[own].name) fail(survivor);
    });
  } catch (const Fault&) {
    std::_Exit(EXIT_FAILURE);
  }
  FAIL("the victim never got to its point");
}

TEST_CASE("a process that throws at any point ends the others with an error") {
  run_with_fate([](pid_t) { throw Fault(); });
}

TEST_CASE("a process that exits at any point ends the others with an error") {
  run_with_fate([](pid_t) { std::_Exit(EXIT_SUCCESS); });
}

TEST_CASE("a process that is killed at any point ends the others with an error") {
  run_with_fate([](pid_t) { std::raise(SIGKILL); });
}

TEST_CASE("a process that stalls at any point ends the others with an error") {
  run_with_fate([](pid_t survivor) {
    while (kill(survivor, 0) == 0) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    std::_Exit(EXIT_SUCCESS);
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace harness
