#include <cmath>
#include <thread>

#include "raw_gpu.hpp"
#include "support/doctest.hpp"

namespace {

ncclResult_t settle(ncclComm_t comm) {
  ncclResult_t state = ncclInProgress;
  for (; state == ncclInProgress; std::this_thread::yield()) ncclCommGetAsyncError(comm, &state);
  return state;
}

/// Runs `body(rank, comm, rig)` on a thread and a device for each rank.
template <class Body>
void on_nccl_ranks(int ranks, Body body) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  std::vector<std::jthread> threads;
  threads.reserve(static_cast<std::size_t>(ranks));
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([=] {
      RawGpu rig(rank);
      ncclConfig_t config{.blocking = 0};
      ncclComm_t comm = nullptr;
      ncclCommInitRankConfig(&comm, ranks, id, rank, &config);
      settle(comm);
      body(rank, comm, rig);
      ncclCommAbort(comm);
    });
  }
}

TEST_CASE("the stand-in's NCCL exchanges, gathers and reduces") {
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    const stand_in::Machine machine({.seed = seed});
    on_nccl_ranks(3, [](int rank, ncclComm_t comm, RawGpu& rig) {
      const auto r = static_cast<float>(rank);
      rig.upload({r, 10 * r, 100 * r});
      ncclGroupStart();
      ncclSend(rig.device + 1, 1, ncclFloat32, (rank + 1) % 3, comm, rig.first);
      ncclRecv(rig.device + 3, 1, ncclFloat32, (rank + 2) % 3, comm, rig.first);
      ncclGroupEnd();
      settle(comm);
      ncclReduceScatter(rig.device, rig.device + rank, 1, ncclFloat32, ncclSum, comm, rig.first);
      settle(comm);
      ncclAllGather(rig.device + rank, rig.device, 1, ncclFloat32, comm, rig.first);
      settle(comm);
      CHECK(rig.download(rig.first, 0) == 3);
      CHECK(rig.download(rig.first, 2) == 300);
      CHECK(rig.download(rig.first, 3) == static_cast<float>(10 * ((rank + 2) % 3)));
    });
  }
}

TEST_CASE("the stand-in's NCCL reports calls that do not match") {
  stand_in::Machine machine;
  bool same_verb = false;
  SUBCASE("in count") { same_verb = true; }
  SUBCASE("in kind") {}
  on_nccl_ranks(2, [=](int rank, ncclComm_t comm, RawGpu& rig) {
    if (rank == 0 || same_verb) {
      ncclAllGather(rig.device + 8, rig.device, rank == 0 ? 1 : 2, ncclFloat32, comm, rig.first);
    } else {
      ncclReduceScatter(rig.device, rig.device + 8, 1, ncclFloat32, ncclSum, comm, rig.first);
    }
    settle(comm);
    cudaStreamSynchronize(rig.first);
  });
  CHECK(violated(machine, "mismatched"));
}

TEST_CASE("the stand-in's NCCL reports bad buffers, and calls made while it is in progress") {
  stand_in::Machine machine;
  on_nccl_ranks(1, [&](int, ncclComm_t comm, RawGpu& rig) {
    const auto gather = [&](const float* from) {
      return ncclAllGather(from, rig.device, 2, ncclFloat32, comm, rig.first);
    };
    const float pageable[2] = {};
    gather(pageable);
    CHECK(violated(machine, "bad buffer"));
    gather(rig.device + 1);
    CHECK(violated(machine, "not in place"));
    while (gather(rig.device) != ncclInProgress) continue;
    cudaEventRecord(rig.event, rig.first);
    CHECK(violated(machine, "in progress"));
    gather(rig.device);
    CHECK(violated(machine, "in progress"));
  });
}

TEST_CASE("in the stand-in, a peer that never arrives holds up the stream until the abort") {
  stand_in::Machine machine;
  machine.cut_off(1);
  on_nccl_ranks(2, [](int, ncclComm_t comm, RawGpu& rig) {
    ncclAllGather(rig.device + 8, rig.device, 1, ncclFloat32, comm, rig.first);
    CHECK(settle(comm) == ncclSuccess);
    for (int poll = 0; poll < 100; ++poll) CHECK(cudaStreamQuery(rig.first) == cudaErrorNotReady);
  });
}

}  // namespace
