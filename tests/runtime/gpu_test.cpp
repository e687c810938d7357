#include <cuda_runtime.h>
#include <zerocore/comm/nccl_comm.hpp>

#include "runtime/training.hpp"
#include "support/doctest.hpp"

#if !defined(RUNTIME_TEST_ON_GPU)
#include "cuda/stand_in/machine.hpp"
#endif

namespace runtime_test {
namespace {

using C = zc::Config;

void upload(void* to, const void* from, std::size_t bytes) {
  REQUIRE(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, cudaStreamLegacy) == cudaSuccess);
  REQUIRE(cudaStreamSynchronize(cudaStreamLegacy) == cudaSuccess);
}

TEST_CASE("a Config's GPU gives the host's bits, under each placement, with a host communicator or with NcclComm") {
#if !defined(RUNTIME_TEST_ON_GPU)
  const stand_in::Machine machine({.devices = 2});
#endif
  int gpus = 0;
  REQUIRE(cudaGetDeviceCount(&gpus) == cudaSuccess);
  if (gpus < 2) MESSAGE("SKIPPED: the runs on two ranks, since this machine has one GPU");
  std::vector<C> configs = lossy;
  configs.push_back({.precision = C::Precision::f16, .master = C::Master::cast_on_gather, .stage = 3});
  configs.push_back({.sums = C::Sums::as_weights, .options = {.stochastic_sums = true}});
  for (const C& on_host : configs) {
    CAPTURE(name_of(on_host));
    for (const C::Placement placement : {C::Placement::cuda, C::Placement::cpu, C::Placement::automatic}) {
      C config = with_two_groups(on_host);
      config.device = C::Device::cuda;
      config.placement = placement;
      zc::run_on_threads(placement == C::Placement::automatic || gpus < 2 ? 1 : 2, [&](const zc::ThreadComm& comm) {
        REQUIRE(cudaSetDevice(comm.rank()) == cudaSuccess);
        Net net;
        zc::AnyOptimizer host(net, with_two_groups(on_host), comm);
        const Bits expected = train(host);
        zc::AnyOptimizer gpu = placement == C::Placement::cuda ? zc::AnyOptimizer(net, config, comm)
                                                               : zc::AnyOptimizer(net, config, zc::NcclComm(comm));
        CHECK(train(gpu, 3, upload) == expected);
        CHECK((gpu.memory().bytes(zc::MemoryKind::moments, zc::Memory::host) > 0) == (placement == C::Placement::cpu));
      });
    }
  }
}

}  // namespace
}  // namespace runtime_test
