#include <cstdint>
#include <utility>
#include <vector>

#include "comm/mpi_rig.hpp"

// These run in this order, in one launch of four processes.

namespace harness {
namespace {

TEST_SUITE_BEGIN("training");

/// Calls `body` for each stage on 1 to 4 ranks. The world is split in two, in reverse order, and both parts train.
void train_on_each_split(const std::function<void(Twin&, MPI_Comm)>& body) {
  REQUIRE(world().size() == 4);
  for (const int first_part : {1, 2, 4}) {
    MPI_Comm part = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, world().rank() < first_part ? 0 : 1, -world().rank(), &part);
    for (int stage = 0; stage <= 3; ++stage) {
      Setup setup = busy_setup(zc::MpiComm(part).size(), {.stage = stage});
      setup.options.max_grad_norm = 4;
      INFO(setup);
      const std::unique_ptr<Rig> rig = maker(part)(model_with_long_messages(), setup);
      Twin twin(*rig, mpi_composition(), setup);
      body(twin, part);
      twin.check_state();
    }
    MPI_Comm_free(&part);
  }
}

void check_all_reduce(MPI_Comm comm) {
  const zc::MpiComm ranks(comm);
  int sum = ranks.rank() + 1;
  MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm);
  CHECK(sum == ranks.size() * (ranks.size() + 1) / 2);
}

TEST_CASE("MpiComm is refused before MPI_Init, and for no communicator") {
  check_throws([] { zc::MpiComm(); }, {"between MPI_Init and MPI_Finalize"});
  world();
  check_throws([] { zc::MpiComm{MPI_COMM_NULL}; }, {"MPI_COMM_NULL"});
}

TEST_CASE("a message too long for an int goes in parts that cover it") {
  constexpr std::int64_t bytes = (std::int64_t{5} << 30) + 7;
  std::int64_t covered = 0;
  zc::detail::for_each_mpi_part(bytes, [&](std::int64_t at, int count) {
    CHECK(at == covered);
    CHECK(count > 0);
    covered += count;
  });
  CHECK(covered == bytes);
}

TEST_CASE("every stage trains as the reference does, with the user's all-reduce between forward and backward") {
  train_on_each_split([](Twin& twin, MPI_Comm comm) {
    for (int step = 0; step < 3; ++step) {
      static_cast<void>(twin.rig.gather(0));  // from the second step on, a prefetch is then in flight
      check_all_reduce(comm);
      static_cast<void>(twin.rig.gather(1));
      twin.pass();
      CHECK(twin.step().applied());
    }
  });
}

TEST_CASE("ranks with different units and numbers of passes train as the reference does") {
  train_on_each_split([](Twin& twin, MPI_Comm comm) {
    for (int step = 0; step < 2; ++step) {
      for (int pass = 0; pass < twin.rig.ranks(); ++pass) {
        twin.pass([&](int rank, std::size_t param) {
          return pass <= rank && (twin.rig.model().tensors[param].unit == 1) == ((rank + step) % 2 == 0);
        });
      }
      if (twin.rig.rank() == 0) static_cast<void>(twin.rig.gather(0));
      twin.rig.barrier();
      check_all_reduce(comm);
      CHECK(twin.step().applied());
    }
  });
}

TEST_CASE("two optimizers keep their messages apart, from each other and from the user's") {
  const int ranks = world().size();
  int received = -1;
  MPI_Request anything = MPI_REQUEST_NULL;
  MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &anything);
  train_two_at_once(maker(MPI_COMM_WORLD), mpi_composition(), ranks);
  MPI_Send(&ranks, 1, MPI_INT, world().rank(), 0, MPI_COMM_WORLD);
  MPI_Wait(&anything, MPI_STATUS_IGNORE);
  CHECK(received == ranks);
}

TEST_CASE("processes that leave normally cause no error") {
  for (int stage = 0; stage <= 3; ++stage) {
    const Setup setup = busy_setup(world().size(), {.stage = stage});
    leave_while_others_lag(maker(MPI_COMM_WORLD), mpi_composition(), setup);
  }
}

TEST_CASE("an optimizer with a handle and a prefetch in flight can outlive MPI_Finalize") {
  const Setup setup = busy_setup(world().size(), {.stage = 3});
  const std::unique_ptr<Rig> rig = maker(MPI_COMM_WORLD)(model_with_long_messages(), setup);
  Twin twin(*rig, mpi_composition(), setup);
  twin.pass();
  twin.step();
  const Rig::Weights weights = rig->gather(0);
  MPI_Finalize();
  check_throws([&] { rig->barrier(); }, {"between MPI_Init and MPI_Finalize"});
}

TEST_SUITE_END();

}  // namespace
}  // namespace harness
