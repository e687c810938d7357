// Muon's step on the matrices of GPT-2's and Llama-2-7B's layers, with one thread for each rank. bench/muon.py sets it
// beside PyTorch's.

#include <algorithm>
#include <chrono>
#include <numeric>
#include <vector>

#include <zerocore/muon.hpp>

#include "bench/trainee.hpp"

namespace bench {
namespace {

using Shapes = std::vector<std::vector<std::int64_t>>;

struct Layers {
  Shapes shapes;
  std::int64_t layers;

  void describe(zc::Manifest& m) const {
    for (std::int64_t layer = 0; layer < layers; ++layer) {
      const zc::UnitId unit = m.add_unit(std::to_string(layer));
      for (const auto& shape : shapes) m.add(unit, {std::to_string(m.parameter_count()), shape});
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
    zc::ShardedOptimizer<Layers,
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

/// The arguments are the ranks, which are threads, and the layers. The first step is timed, since its products dwarf
/// what it sets up.
void muon(benchmark::State& state, const Shapes& shapes) {
  const auto ranks = static_cast<int>(state.range(0));
  Layers model{shapes, state.range(1)};
  std::vector<double> products(static_cast<std::size_t>(ranks));
  double seconds = 0;
  for ([[maybe_unused]] const auto round : state) {
    zc::run_on_threads(ranks, [&](const zc::ThreadComm& comm) {
      MuonOptimizer optimizer(model, {.threads = 1}, comm);
      const double step = muon_step(optimizer);
      products[static_cast<std::size_t>(comm.rank())] = optimizer.policy<TransformClock>().seconds;
      if (comm.rank() == 0) seconds = step;
    });
    state.SetIterationTime(seconds);
  }
  state.counters["busiest_share_of_products"] =
      std::ranges::max(products) / std::accumulate(products.begin(), products.end(), 0.0);
  state.counters["bf16"] = zc::detail::Products<void>::has_bf16() ? 1 : 0;
  state.counters["products_share_of_step"] = std::ranges::max(products) / seconds;
}

void once_on_one_and_two_ranks(benchmark::internal::Benchmark* benchmark, int layers) {
  benchmark->ArgNames({"ranks", "layers"})
      ->ArgsProduct({{1, 2}, {layers}})
      ->UseManualTime()
      ->Iterations(1)
      ->Unit(benchmark::kSecond);
}

BENCHMARK_CAPTURE(muon, gpt2, Shapes{{2304, 768}, {768, 768}, {3072, 768}, {768, 3072}})->Apply([](auto* benchmark) {
  once_on_one_and_two_ranks(benchmark, 2);
});
BENCHMARK_CAPTURE(
    muon, llama,
    Shapes{{4096, 4096}, {4096, 4096}, {4096, 4096}, {4096, 4096}, {11008, 4096}, {11008, 4096}, {4096, 11008}})
    ->Apply([](auto* benchmark) { once_on_one_and_two_ranks(benchmark, 1); });

}  // namespace
}  // namespace bench
