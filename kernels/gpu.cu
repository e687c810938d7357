#include <memory>
#include <vector>

#include <zerocore/comm/nccl_comm.hpp>
#include <zerocore/kernels/cuda/cublas.cuh>

#include <zerocore/runtime/kernels.hpp>

namespace zerocore::detail::runtime {

void add_gpu(Given& given, const Config& config) {
  Composition& c = given.policies;
  auto* const stream = config.stream == nullptr ? cudaStreamLegacy : static_cast<cudaStream_t>(config.stream);
  auto* const hardware = c.bind<BoundHardware>([&] { return CudaDevice({.stream = stream}); });
  c.hardware = hardware;
  if (!given.moves_device_memory && c.transport->size() > 1) {
    c.transport =
        c.bind<BoundTransport>([&] { return NcclComm(std::shared_ptr<Transport>(c.transport, [](Transport*) {})); });
  }

  CudaDevice* const gpu = &hardware->device();
  const std::vector<Config::Rule> rules = rules_of(config);
  for (std::size_t i = 0; i < rules.size(); ++i) {
    RuleCode& of_rule = c.arithmetic->rules[i];
    const auto add_kernels = [&](ChunkCode& code, const Stored& stored) {
      add_gpu_kernels(c, code, gradient_kernels(c, gpu, stored.precision, config.sums),
                      state_kernels(c, gpu, rules[i], stored, *of_rule.rule));
      code.algorithms = device_algorithms(c, *gpu, stored);
    };
    add_kernels(of_rule.mixed, Stored::of(config));
    add_kernels(of_rule.fp32, Stored::of(config).in_fp32());
  }
  if (c.arithmetic->matrices != nullptr) c.arithmetic->matrices = c.make<BoundMatrixPhaseFactory<CudaDevice>>(gpu);
}

}  // namespace zerocore::detail::runtime
