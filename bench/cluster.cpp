// A simulation, and no measurement: a step of one pass on Llama-2-7B's shapes, with 4,096 tokens for each GPU and the
// default options. Its arithmetic is the weights' matrix products. See virtual_cluster.hpp for the machine.

#include <benchmark/benchmark.h>

#include <string>
#include <vector>
#include <zerocore/update/muon.hpp>

#include "bench/virtual_cluster.hpp"

namespace cluster {
namespace {

class Llama {
 public:
  int hidden_group = 0;  ///< That of the layers' matrices.

  void describe(zc::Manifest& manifest) {
    constexpr std::int64_t tokens = 4096, vocabulary = 32000, width = 4096, hidden = 11008;
    const auto add_unit = [&](const std::vector<std::vector<std::int64_t>>& shapes) {
      const zc::UnitId unit = manifest.add_unit(std::to_string(manifest.unit_count()));
      double& seconds = forward_seconds_.emplace_back();
      for (const auto& shape : shapes) {
        const zc::ParamId param = manifest.add(unit, {std::to_string(manifest.parameter_count()), shape,
                                                      shape.size() == 2 && shapes.size() > 2 ? hidden_group : 0});
        const bool multiplied = shape.size() == 2 && unit.index() > 0;  // The embedding is only looked up.
        seconds += multiplied ? static_cast<double>(2 * tokens * manifest.size(param)) / Rates::flops : 0;
      }
    };
    add_unit({{vocabulary, width}});
    std::vector<std::vector<std::int64_t>> layer(4, {width, width});
    layer.insert(layer.end(), {{hidden, width}, {hidden, width}, {width, hidden}, {width}, {width}});
    for (int count = 0; count < 32; ++count) add_unit(layer);
    add_unit({{width}, {vocabulary, width}});
  }

  static void initialize(zc::ParamId, std::int64_t, std::span<float> values) { std::ranges::fill(values, 0.0F); }

  /// Returns the seconds of its arithmetic.
  double step(zc::OptimizerBase& optimizer, Clock& clock) const {
    double arithmetic = 0;
    for (std::size_t index = 0; index < forward_seconds_.size(); ++index) {
      const zc::Weights weights = optimizer.gather(zc::UnitId(index));
      clock.enqueue(zc::StreamRole::compute, forward_seconds_[index]);
      arithmetic += 3 * forward_seconds_[index];
    }
    zc::Pass pass = optimizer.begin_pass();
    for (std::size_t index = forward_seconds_.size(); index-- > 0;) {
      const zc::UnitId unit(index);
      zc::Weights weights = optimizer.gather(unit);
      zc::Gradients gradients = pass.open(unit);
      for (const zc::ParamId param : optimizer.manifest().parameters(unit))
        static_cast<void>(gradients.view<zc::bf16>(param));
      clock.enqueue(zc::StreamRole::compute, 2 * forward_seconds_[index]);
      weights.release();
      gradients.commit();
    }
    pass.finish();
    if (!optimizer.step().applied()) throw zc::UsageError("the simulated step was skipped");
    return arithmetic;
  }

 private:
  std::vector<double> forward_seconds_;  ///< Of each unit.
};

void simulated_step(benchmark::State& state) {
  const auto argument = [&](std::size_t index) { return static_cast<int>(state.range(index)); };
  Clock clock;
  Llama model;
  model.hidden_group = argument(3);
  zc::ShardedOptimizer<Llama, zc::Policies<zc::Device<Gpu>, zc::Comm<Network>, zc::Sharding<zc::HybridShard>,
                                           zc::Update<zc::PerGroup<zc::AdamW, zc::Muon>>>>
      optimizer(
          model,
          {.groups = {zc::AdamW::Hyper{}, zc::Muon::Hyper{}}, .max_grad_norm = 1.0, .ranks_per_node = gpus_per_node},
          Gpu{&clock}, Network(clock, argument(0)), zc::HybridShard(argument(2), argument(1)));
  clock.counts = {};
  for (int warming = 0; warming < 3; ++warming) model.step(optimizer, clock);  // The first has no prefetches.
  const int allocations = clock.counts.allocations;
  for ([[maybe_unused]] const auto iteration : state) {
    const double start = clock.end();
    clock.counts = {};
    const double arithmetic = model.step(optimizer, clock);
    state.SetIterationTime(clock.end() - start);
    state.counters = {{"times_arithmetic", (clock.end() - start) / arithmetic},
                      {"nic_gb", clock.counts.nic_bytes / 1e9},
                      {"transfer_groups", clock.counts.transfer_groups},
                      {"host_exchanges", clock.counts.host_exchanges},
                      {"allocations_in_steps", allocations + clock.counts.allocations}};
  }
}

BENCHMARK(simulated_step)
    ->ArgNames({"gpus", "stage", "shards", "muon"})
    ->ArgsProduct({{8}, {3, 2}, {8}, {0}})
    ->ArgsProduct({{64}, {3, 2}, {64}, {0, 1}})
    ->Args({64, 3, 8, 0})
    ->UseManualTime()
    ->Iterations(1)
    ->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace cluster
