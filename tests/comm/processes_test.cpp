// Three processes that train together, and lose one. Each case is a launch of its own.
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "comm/mpi_world.hpp"
#include "comm/processes.hpp"
#include "comm/scenarios.hpp"

namespace harness {
namespace {

TEST_SUITE_BEGIN("processes");

std::vector<Composition> with_one_thread_each() {
  REQUIRE(world().size() == 3);
  std::vector<Composition> all = compositions_on_processes();
  for (Composition& composition : all) {
    composition.launch = [](int, const auto& body) { zc::run_on_threads(1, body); };
  }
  return all;
}

TEST_CASE("processes_train: as the reference does, with the same units and with different ones") {
  for (const Composition& composition : with_one_thread_each()) {
    for (const int stage : {0, 2, 3}) {
      run_twins(composition, model_with_long_messages(), busy_setup(3, {.stage = stage}), [](Twin& twin) {
        for (int step = 0; step < 3; ++step) {
          twin.pass();
          twin.pass([&](int rank, std::size_t param) { return (rank + step) % 2 == (param == 0 ? 0 : 1); });
          CHECK(twin.step().applied());
        }
      });
    }
    const Setup setup = busy_setup(3, {.stage = 3});
    composition.launch(1, [&](const zc::ThreadComm& comm) {  // two optimizers, which the ranks use in different orders
      const auto make = [&] { return composition.make(composition, model_with_long_messages(), setup, comm); };
      const std::array rigs{make(), make()};
      std::array twins{Twin(*rigs[0], composition, setup), Twin(*rigs[1], composition, setup)};
      for (const int turn : {0, 1}) twins[(rigs[0]->rank() + turn) % 2 == 0 ? 0 : 1].pass();
      for (Twin& twin : twins) CHECK(twin.step().applied());
      for (Twin& twin : twins) twin.check_state();
    });
  }
  MPI_Finalize();
}

/// The victim agrees to a gather in the second step, and fails before it starts its side. On a GPU the others are by
/// then waiting for their own streams, which only the watchdog can free. No process can reach MPI_Finalize, so CTest
/// goes by what the survivors print.
void lose_a_process(const std::function<void(pid_t survivor)>& fail) {
  alarm(120);  // The launcher has been told to end no process, so none may wait for ever.
  const Composition composition = with_one_thread_each().front();
  pid_t survivor = getpid();
  MPI_Bcast(&survivor, sizeof(survivor), MPI_BYTE, 0, MPI_COMM_WORLD);
  int steps = 0;
  Setup setup = busy_setup(3, {.stage = 3});
  setup.options.timeout = composition.on_host ? fault_timeout : zc::Seconds(20);  // NCCL takes seconds to connect
  setup.on_event = [&](const zc::Event& event, bool beginning) {
    if (beginning && event.rank == victim && event.activity == zc::Activity::gather && steps == 1) fail(survivor);
  };
  check_throws<zc::CommError>(
      [&] {
        run(composition, sized_model({1 << 20}), setup, [&](Rig& rig) {
          for (; steps < 2; ++steps) {
            static_cast<void>(rig.weights(0));
            rig.give(0, Values(1 << 20, 1));
            rig.step();
          }
        });
      },
      {composition.on_host ? "to exchange the weights"
                           : ""});  // On a GPU, NCCL or the next agreement may notice first.
  CHECK(steps == 1);
  std::cout << "outlived the victim" << std::endl;
}

TEST_CASE("processes_lose_a_killed_rank: the others end with an error") {
  lose_a_process([](pid_t) { std::raise(SIGKILL); });
}

TEST_CASE("processes_lose_a_stalled_rank: the others end with an error") {
  lose_a_process([](pid_t survivor) {
    while (kill(survivor, 0) == 0) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    std::_Exit(EXIT_SUCCESS);
  });
}

TEST_SUITE_END();

}  // namespace
}  // namespace harness
