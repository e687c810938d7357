// What ten times the parameters or units costs: 100,000 small ones against 10,000. Each counter is a ratio of times.
// Linear work gives 10, or somewhat more as the larger model outgrows the caches. Quadratic work gives about 100.

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "bench/trainee.hpp"

namespace bench {
namespace {

using Optimizer = zc::ShardedOptimizer<Shape, zc::Policies<zc::Sharding<zc::ZeroStage>, zc::Comm<zc::ThreadComm>>>;

constexpr std::int64_t elements = 8;

/// With `holding`, every unit's weights and gradients are alive at once, and are let go oldest first.
void train(Optimizer& optimizer, bool holding) {
  const std::vector<zc::bf16> gradient(elements, zc::bf16(0.01F));
  std::vector<zc::Weights> weights;
  std::vector<zc::Gradients> openings;
  const auto let_go = [&] {
    for (zc::Gradients& opening : openings) opening.commit();
    openings.clear();
    weights.clear();
  };
  zc::Pass pass = optimizer.begin_pass();
  for (std::size_t index = 0; index < optimizer.manifest().unit_count(); ++index) {
    const zc::UnitId unit(index);
    weights.push_back(optimizer.gather(unit));
    openings.push_back(pass.open(unit));
    for (const zc::ParamId param : optimizer.manifest().parameters(unit)) openings.back().add(param, gradient);
    if (!holding) let_go();
  }
  let_go();
  pass.finish();
  require_applied(optimizer.step());
}

void rewrite_each_parameter(Optimizer& optimizer) {
  for (std::size_t index = 0; index < optimizer.manifest().parameter_count(); ++index) {
    optimizer.write(zc::ParamId(index), optimizer.read(zc::ParamId(index)));
  }
}

/// The fewest seconds that each phase of an optimizer's life has taken.
using Times = std::map<std::string, double>;

void live(Shape shape, int stage, int ranks, Times& best) {
  zc::run_on_threads(ranks, [&](zc::ThreadComm comm) {
    const auto time = [&](const char* phase, const std::function<void()>& work) {
      const double seconds = seconds_of(work);
      if (comm.rank() != 0) return;
      double& least = best.try_emplace(phase, seconds).first->second;
      least = std::min(least, seconds);
    };
    std::optional<Optimizer> optimizer;
    time("construct", [&] { optimizer.emplace(shape, Optimizer::Options{.threads = 1}, zc::ZeroStage(stage), comm); });
    for (int step = 0; step < 2; ++step) time("step", [&] { train(*optimizer, false); });
    // The second one finds the pool full of what the first gave back.
    time("all_held", [&] { train(*optimizer, true), train(*optimizer, true); });
    time("write_each", [&] { rewrite_each_parameter(*optimizer); });
    time("destroy", [&] { optimizer.reset(); });
  });
}

void ten_times(benchmark::State& state, int Shape::*count) {
  Times small;
  Times large;
  const auto run = [&](int many, Times& times) {
    Shape shape{.elements = elements};
    shape.*count = many;
    live(shape, static_cast<int>(state.range(0)), static_cast<int>(state.range(1)), times);
  };
  for ([[maybe_unused]] const auto round : state) {
    run(10'000, small);
    run(100'000, large);
  }
  for (const auto& [phase, seconds] : large) state.counters[phase] = seconds / small[phase];
}

void at_some_stages(benchmark::internal::Benchmark* benchmark) {
  benchmark->ArgNames({"stage", "ranks"})->Args({2, 1})->Args({1, 2})->Args({3, 2});
  benchmark->Iterations(3)->UseRealTime()->Unit(benchmark::kSecond);
}

BENCHMARK_CAPTURE(ten_times, parameters_in_one_unit, &Shape::parameters)->Apply(at_some_stages);
BENCHMARK_CAPTURE(ten_times, units, &Shape::units)->Apply(at_some_stages);

}  // namespace
}  // namespace bench
