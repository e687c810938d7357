#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

#include "comm/mpi_rig.hpp"

// Each of these is a launch of its own, of two processes that talk over TCP: MPI's thread level is set only once.

namespace harness {
namespace {

TEST_SUITE_BEGIN("levels");

/// Rank 0 starts a prefetch that is far larger than a socket's buffer, and then makes no call to MPI until rank 1 has
/// seen that transfer end.
void compute_during_a_prefetch() {
  pid_t first = getpid();
  MPI_Bcast(&first, sizeof(first), MPI_BYTE, 0, MPI_COMM_WORLD);
  const auto sign = std::filesystem::temp_directory_path() / ("zerocore-prefetched-" + std::to_string(first));
  Description model = sized_model({1, 32 << 20}, true);
  model.tensors[1].trainable = false;
  model.tensors[1].initial = 1;
  int gathers = 0;
  Setup setup{2, {.stage = 3}};
  setup.on_event = [&](const zc::Event& event, bool beginning) {
    gathers += beginning && event.activity == zc::Activity::gather ? 1 : 0;
  };
  std::unique_ptr<Rig> rig = maker(MPI_COMM_WORLD)(model, setup);
  for (const std::size_t unit : Indices{0, 1}) static_cast<void>(rig->gather(unit));
  rig->give(0, Values{1});
  rig->step();

  gathers = 0;
  static_cast<void>(rig->gather(0));
  CHECK(gathers == 2);
  if (world().rank() == 1) {
    rig.reset();  // which waits for all that is in flight
    std::ofstream{sign};
  } else {
    CHECK(zc::detail::poll_until(zc::Seconds(30), [&] { return std::filesystem::exists(sign); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
  std::filesystem::remove(sign);
}

TEST_CASE("with MPI_THREAD_MULTIPLE, transfers go on while a rank computes") {
  CHECK(world(MPI_THREAD_MULTIPLE).progresses_in_background());
  compute_during_a_prefetch();
  MPI_Finalize();
}

TEST_CASE("with MPI_THREAD_SERIALIZED, no transfer is left to stall, and two threads may each have an optimizer") {
  CHECK(!world(MPI_THREAD_SERIALIZED).progresses_in_background());
  compute_during_a_prefetch();
  train_two_at_once(maker(MPI_COMM_WORLD), mpi_composition(), 2);
  MPI_Finalize();
}

TEST_CASE("with MPI_THREAD_FUNNELED, a call from another thread is refused with the cure") {
  world(MPI_THREAD_FUNNELED);
  const MakeRig make = maker(MPI_COMM_WORLD);
  const Setup setup = busy_setup(2, {.stage = 3});
  const std::unique_ptr<Rig> rig = make(mixed_model(), setup);
  std::thread([&] {
    check_throws([] { zc::MpiComm(); }, {"thread level", "MPI_THREAD_MULTIPLE"});
    check_throws([&] { make(mixed_model(), setup); }, {"MPI_THREAD_MULTIPLE"});
    check_throws<zc::CommError>([&] { rig->barrier(); }, {"MPI_THREAD_MULTIPLE"});
  }).join();
  MPI_Finalize();
}

TEST_SUITE_END();

}  // namespace
}  // namespace harness
