#include <memory>
#include <utility>

#include <zerocore/comm/nccl_comm.hpp>
#include <zerocore/gpu/cuda_device.cuh>

#include "kernels.hpp"

namespace zerocore::detail::runtime {

void add_gpu(Given& given, const Config& config) {
  Composition& c = *given.policies;
  auto* const stream = config.stream == nullptr ? cudaStreamLegacy : static_cast<cudaStream_t>(config.stream);
  const auto hardware = c.bind<BoundHardware>([&] { return CudaDevice({.stream = stream}); });
  c.hardware = hardware;
  if (!given.moves_device_memory && c.transport->size() > 1) {
    c.transport = c.bind<BoundTransport>([&] { return NcclComm(c.transport); });
  }

  const auto add_kernels = [&](ChunkCode& code, const Stored& stored) {
    CudaDevice* const gpu = &hardware->device();
    code.gradients = gradient_kernels(gpu, stored.precision, config.sums);
    code.state =
        std::make_unique<OnEitherProcessor>(std::move(code.state), state_kernels(gpu, config.rule, stored, *c.update));
  };
  add_kernels(c.arithmetic->mixed, Stored::of(config));
  add_kernels(c.arithmetic->fp32, Stored::of(config).in_fp32());
}

}  // namespace zerocore::detail::runtime
