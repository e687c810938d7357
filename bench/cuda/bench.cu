// Each GPU kernel, and a whole step under each placement, against a device-to-device copy in the same run.
// `of_copy` is the ratio of their bandwidths, counting the bytes that the work cannot avoid.
#include <benchmark/benchmark.h>

#include <functional>
#include <iostream>
#include <memory>
#include <vector>
#include <zerocore/cuda.cuh>

#include "bench/ratio.hpp"
#include "examples/policies/ada_belief.hpp"

namespace {

namespace zc = zerocore;
using namespace zc::detail;
using zc::bf16;

constexpr std::int64_t elements = 1 << 27;
constexpr std::int64_t parameters = 32;
constexpr std::int64_t parameter_size = elements / parameters;

/// Its bytes are 0x3c, which makes about 0.01 in bf16 and in float: zeros would take the slow path of a division.
class Array {
 public:
  explicit Array(std::int64_t bytes, zc::Memory memory = zc::Memory::device)
      : data_(static_cast<std::byte*>(cuda_allocate(memory, bytes)), {memory}) {
    if (!data_) throw zc::OutOfMemory("the benchmarks need about 8 GiB of GPU memory");
    check_cuda(cudaMemset(data_.get(), 0x3c, to_size(bytes)), "filling an array");
  }

  template <class T = std::byte>
  [[nodiscard]] T* get() const {
    return reinterpret_cast<T*>(data_.get());
  }

 private:
  std::unique_ptr<std::byte, CudaFree> data_;
};

/// Several calls in a row, so that the GPU does not wait for the host.
double seconds_on_gpu(const std::function<void()>& work) {
  constexpr int calls = 5;
  check_cuda(cudaDeviceSynchronize(), "running a benchmark");
  const double seconds = bench::seconds_of([&] {
    for (int call = 0; call < calls; ++call) work();
    check_cuda(cudaDeviceSynchronize(), "running a benchmark");
  });
  return seconds / calls;
}

/// The copy reads and writes as many bytes in all as the work does.
void against_copy(benchmark::State& state, std::int64_t bytes_per_element, const std::function<void()>& work) {
  const std::int64_t half = bytes_per_element * elements / 2;
  const Array from(half), to(half);
  const auto copy = [&] {
    check_cuda(cudaMemcpyAsync(to.get(), from.get(), to_size(half), cudaMemcpyDefault, cudaStreamLegacy), "copying");
  };
  bench::compare(
      state, "of_copy", [&] { return seconds_on_gpu(work); }, [&] { return seconds_on_gpu(copy); });
  state.SetBytesProcessed(state.iterations() * 2 * half);
}

template <class Kernel>
void measure_kernel(benchmark::State& state, std::int64_t bytes_per_element, const Kernel& kernel) {
  const Array stats(parameters * sizeof(GradientStats), zc::Memory::host);
  gpu::Launcher launcher(cudaStreamLegacy);
  std::vector<Task<Kernel>> tasks;
  tasks.reserve(parameters);
  for (std::int64_t p = 0; p < parameters; ++p) {
    tasks.push_back({kernel, {p * parameter_size, parameter_size, p * parameter_size}, stats.get<GradientStats>() + p});
  }
  against_copy(state, bytes_per_element, [&] { launcher.run<true, Kernel>(tasks); });
}

void kernel_add(benchmark::State& state) {
  const Array source(2 * elements), target(2 * elements);
  measure_kernel(state, 2 + 2, AddKernel<bf16>{source.get<bf16>(), target.get<bf16>(), false, false});
}

void kernel_sum_of_four_ranks(benchmark::State& state) {
  const Array own(2 * elements), received(2 * elements * 3), sum(4 * elements);
  measure_kernel(state, 4 * 2 + 4,
                 SumKernel<bf16, float>({own.get(), 0, received.get(), elements, 4, 4}, sum.get(), false));
}

/// From a gradient in bf16, as a step of one pass leaves it on one rank, or else from an fp32 sum.
template <class Rule, class Gradient, class Moments = zc::Fp32Moments>
void kernel_update(benchmark::State& state) {
  using Kernel = UpdateKernel<StateView<bf16, zc::SplitMaster, Moments>, Rule>;
  constexpr std::int64_t moment_bytes = size_or_zero<typename Moments::Element>;
  const Array weights(2 * elements), master(2 * elements), moments(8 * elements), sum(4 * elements);
  const Kernel kernel{{{weights.get(), master.get(), moments.get(), 4 * elements, elements, 0b10}},
                      sum.get(),
                      Multiplier::of(1),
                      std::same_as<Gradient, bf16>};
  gpu::Launcher launcher(cudaStreamLegacy);
  std::vector<Task<Kernel>> tasks;
  for (std::int64_t at = 0; at < elements; at += parameter_size) {
    tasks.push_back({kernel, {at, parameter_size, Rule().prepare({{}, 1})}});
  }
  against_copy(state, size_or_zero<Gradient> + 2 * (4 + 2 * moment_bytes), [&] { launcher.run<false, Kernel>(tasks); });
}

/// Four parameters to a unit.
struct Net {
  static void describe(zc::Manifest& manifest) {
    zc::UnitId unit;
    for (int p = 0; p < parameters; ++p) {
      if (p % 4 == 0) unit = manifest.add_unit(text("unit", p / 4));
      manifest.add(unit, {.name = text("weight", p), .shape = {parameter_size}});
    }
  }
  static void initialize(zc::ParamId, std::int64_t, std::span<float> out) { std::ranges::fill(out, 0.5F); }
};

/// Hands over every gradient with `add`, sums, clips and updates.
template <class Where>
void step(benchmark::State& state, Where placement) {
  Net net;
  zc::ShardedOptimizer<Net, zc::Policies<zc::Device<zc::CudaDevice>, zc::Placement<Where>>> optimizer(
      net, {.max_grad_norm = 1.0}, placement);
  const Array gradient(2 * elements);
  against_copy(state, (2 + 2) + (2 + 2 * 12), [&] {
    zc::Pass pass = optimizer.begin_pass();
    for (std::size_t unit = 0; unit < parameters / 4; ++unit) {
      const zc::Weights weights = optimizer.gather(zc::UnitId(unit));
      zc::Gradients gradients = pass.open(zc::UnitId(unit));
      for (std::size_t p = 4 * unit; p < 4 * unit + 4; ++p) {
        gradients.add(zc::ParamId(p), std::span<const bf16>(gradient.get<bf16>() + p * parameter_size, parameter_size));
      }
      gradients.commit();
    }
    pass.finish();
    optimizer.step();
  });
}

BENCHMARK(kernel_add)->Apply(bench::in_rounds);
BENCHMARK(kernel_sum_of_four_ranks)->Apply(bench::in_rounds);
BENCHMARK(kernel_update<zc::AdamW, bf16>)->Apply(bench::in_rounds);
BENCHMARK(kernel_update<zc::AdamW, float>)->Apply(bench::in_rounds);
BENCHMARK(kernel_update<zc::AdamW, float, zc::CompactMoments>)->Apply(bench::in_rounds);
BENCHMARK(kernel_update<AdaBelief, float>)->Apply(bench::in_rounds);  // a user's rule
BENCHMARK_CAPTURE(step, cuda_placement, zc::CudaPlacement())->Apply(bench::in_rounds);
BENCHMARK_CAPTURE(step, cpu_placement, zc::CpuPlacement())->Apply(bench::in_rounds);
BENCHMARK_CAPTURE(step, auto_placement, zc::AutoPlacement())->Apply(bench::in_rounds);
BENCHMARK_CAPTURE(step, auto_placement_in_half_the_room, zc::AutoPlacement({.budget = 12 * elements}))
    ->Apply(bench::in_rounds);

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  try {
    current_cuda_device();
    benchmark::RunSpecifiedBenchmarks();
  } catch (const zc::Error& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
