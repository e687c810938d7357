// Gathers, reductions and agreement, among ranks that are threads.

#include <malloc.h>

#include <functional>
#include <vector>

#include "bench/trainee.hpp"

namespace bench {
namespace {

struct Sent {
  double messages = 0;
  double bytes = 0;
};

struct CountingComm : zc::ThreadComm {
  Sent* sent;

  [[nodiscard]] Transfer start(const zc::Exchange& exchange) {
    for (const zc::Message& message : exchange.sends) {
      ++sent->messages;
      sent->bytes += static_cast<double>(message.bytes);
    }
    return ThreadComm::start(exchange);
  }
};

using Optimizer = zc::ShardedOptimizer<Shape, Bf16<zc::Sharding<zc::Zero3>, zc::Comm<CountingComm>>>;

/// `work(optimizer, sent)` runs on each rank, and `sent` starts at zero.
void on_ranks(int ranks, Shape shape, const std::function<void(Optimizer&, const Sent&)>& work) {
  zc::run_on_threads(ranks, [&](zc::ThreadComm comm) {
    Sent sent;
    Optimizer optimizer(shape, {.threads = 1}, CountingComm{comm, &sent});
    sent = {};
    work(optimizer, sent);
  });
}

constexpr Shape model{.elements = 1 << 23, .units = 16};

/// Two ranks work at once, and then copy at once. `bytes` is what each cannot avoid reading and writing.
void against_copy(benchmark::State& state, std::int64_t bytes, const std::function<void(Optimizer&)>& work) {
  on_ranks(2, model, [&](Optimizer& optimizer, const Sent&) {
    Copy copy(bytes);
    const auto ours = [&] {
      optimizer.discard_gradients();
      return seconds_of([&] { work(optimizer); });
    };
    const auto baseline = [&] {
      optimizer.barrier();
      return seconds_of([&] { copy.on_this_thread(); });
    };
    if (optimizer.rank() == 0) return compare(state, "share_of_copy", ours, baseline);
    for (benchmark::IterationCount round = -warm_ups; round < state.max_iterations; ++round) ours(), baseline();
  });
  state.SetBytesProcessed(state.iterations() * bytes);
}

void gather_all(Optimizer& optimizer) {
  for (std::size_t unit = 0; unit < optimizer.manifest().unit_count(); ++unit) {
    optimizer.gather(zc::UnitId(unit)).release();
  }
}

/// Each rank copies both shards of the weights.
void gather_and_release(benchmark::State& state) { against_copy(state, (2 + 2) * model.size(), gather_all); }

/// Each rank copies its gradients in, copies half of the other's, and adds two halves into one.
void add_and_reduce(benchmark::State& state) {
  const Array<zc::bf16> gradient(model.elements, zc::bf16(0.001F));
  against_copy(state, (4 + 2 + 3) * model.size(), [&](Optimizer& optimizer) {
    zc::Pass pass = optimizer.begin_pass();
    for (std::size_t unit = 0; unit < optimizer.manifest().unit_count(); ++unit) {
      zc::Gradients open = pass.open(zc::UnitId(unit));
      open.add(zc::ParamId(unit), std::span<const zc::bf16>(gradient));
      open.commit();
    }
    pass.finish();
  });
}

/// A step of a model of 1,024 empty parameters, which is all agreement. The counters are for one rank.
void agreement(benchmark::State& state) {
  const auto ranks = static_cast<int>(state.range());
  on_ranks(ranks, {.elements = 0, .parameters = 1024}, [&](Optimizer& optimizer, const Sent& sent) {
    if (optimizer.rank() != 0) {
      for (benchmark::IterationCount round = 0; round < state.max_iterations; ++round) optimizer.step();
      return;
    }
    // Now, since the other ranks are gone once their last step is over.
    state.counters["heap_bytes"] = static_cast<double>(mallinfo2().uordblks + mallinfo2().hblkhd) / ranks;
    for ([[maybe_unused]] const auto round : state) state.SetIterationTime(seconds_of([&] { optimizer.step(); }));
    state.counters["messages"] = {sent.messages, benchmark::Counter::kAvgIterations};
    state.counters["bytes"] = {sent.bytes, benchmark::Counter::kAvgIterations};
  });
}

BENCHMARK(gather_and_release)->Apply(in_rounds);
BENCHMARK(add_and_reduce)->Apply(in_rounds);
BENCHMARK(agreement)->RangeMultiplier(2)->Range(2, 256)->UseManualTime()->Iterations(50)->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace bench
