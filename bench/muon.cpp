// Muon's step on the matrices of GPT-2's layers. bench/muon.py sets the first benchmark beside PyTorch's.

#include <algorithm>
#include <chrono>
#include <numeric>
#include <vector>

#include <zerocore/muon.hpp>

#include "bench/trainee.hpp"

namespace bench {
namespace {

struct Gpt2Layers {
  std::int64_t layers;

  void describe(zc::Manifest& m) const {
    for (std::int64_t layer = 0; layer < layers; ++layer) {
      const zc::UnitId unit = m.add_unit(std::to_string(layer));
      for (const auto& [rows, columns] : {std::pair(2304, 768), {768, 768}, {3072, 768}, {768, 3072}})
        m.add(unit, {std::to_string(m.parameter_count()), {rows, columns}});
    }
  }
  static void initialize(zc::ParamId param, std::int64_t offset, std::span<float> out) {
    zc::fill_normal(param, offset, out);
  }
};

/// Adds up the time of the products.
struct TransformClock {
  double seconds = 0;
  std::chrono::steady_clock::time_point began{};

  void begin(const zc::Event& event) {
    if (event.activity == zc::Activity::transform) began = std::chrono::steady_clock::now();
  }
  void end(const zc::Event& event) {
    if (event.activity == zc::Activity::transform)
      seconds += zc::Seconds(std::chrono::steady_clock::now() - began).count();
  }
};

using MuonOptimizer =
    zc::ShardedOptimizer<Gpt2Layers,
                         zc::Policies<zc::Update<zc::Muon>, zc::Comm<zc::ThreadComm>, zc::Observer<TransformClock>>>;

/// Seconds of `step`, without the handing over of gradients.
double muon_step(MuonOptimizer& optimizer) {
  zc::Pass pass = optimizer.begin_pass();
  for (std::size_t unit = 0; unit < optimizer.manifest().unit_count(); ++unit) {
    zc::Gradients open = pass.open(zc::UnitId(unit));
    std::minstd_rand random;
    for (const zc::ParamId param : optimizer.manifest().parameters(open.unit()))
      std::ranges::generate(open.view<zc::bf16>(param),
                            [&] { return zc::bf16(static_cast<float>(random() % 255) - 127); });
    open.commit();
  }
  pass.finish();
  optimizer.barrier();
  return seconds_of([&] { require_applied(optimizer.step()); });
}

/// The arguments are the ranks, which are threads that share the cores, and the layers.
void muon(benchmark::State& state) {
  const auto ranks = static_cast<int>(state.range(0));
  Gpt2Layers model{state.range(1)};
  std::vector<double> products(static_cast<std::size_t>(ranks));
  double seconds = 0;
  for ([[maybe_unused]] const auto round : state) {
    zc::run_on_threads(ranks, [&](const zc::ThreadComm& comm) {
      MuonOptimizer optimizer(model, {}, comm);
      muon_step(optimizer);
      const double before = optimizer.policy<TransformClock>().seconds, step = muon_step(optimizer);
      products[static_cast<std::size_t>(comm.rank())] = optimizer.policy<TransformClock>().seconds - before;
      if (comm.rank() == 0) seconds = step;
    });
    state.SetIterationTime(seconds);
  }
  state.counters["busiest_share_of_products"] =
      std::ranges::max(products) / std::accumulate(products.begin(), products.end(), 0.0);
  state.counters["products_share_of_step"] = std::ranges::max(products) / seconds;
}
BENCHMARK(muon)
    ->ArgNames({"ranks", "layers"})
    ->Args({1, 1})
    ->Args({1, 12})
    ->Args({2, 12})
    ->UseManualTime()
    ->Iterations(1)
    ->Unit(benchmark::kSecond);

}  // namespace
}  // namespace bench
