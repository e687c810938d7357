#include <memory>
#include <utility>
#include <vector>

#include <zerocore/comm/nccl_comm.hpp>
#include <zerocore/kernels/cuda/cublas.cuh>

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

  CudaDevice* const gpu = &hardware->device();
  const std::vector<Config::Rule> rules = rules_of(config);
  for (std::size_t i = 0; i < rules.size(); ++i) {
    RuleCode& of_rule = c.arithmetic->rules[i];
    const auto add_kernels = [&](ChunkCode& code, const Stored& stored) {
      add_gpu_kernels(code, gradient_kernels(gpu, stored.precision, config.sums),
                      state_kernels(gpu, rules[i], stored, *of_rule.rule));
    };
    add_kernels(of_rule.mixed, Stored::of(config));
    add_kernels(of_rule.fp32, Stored::of(config).in_fp32());
  }
  c.arithmetic->make_matrix_kernels = [gpu] { return std::make_unique<BoundMatrixKernels<CudaDevice>>(gpu); };
}

}  // namespace zerocore::detail::runtime
