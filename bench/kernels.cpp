// Each host kernel alone, on 2^27 parameters. `share_of_copy` is its bandwidth as a share of memcpy's.

#include <functional>

#include "bench/trainee.hpp"

namespace bench {
namespace {

constexpr std::int64_t size = Shape{}.size();

void against_copy(benchmark::State& state, std::int64_t bytes, const std::function<double()>& ours) {
  Copy copy(bytes);
  compare(state, "share_of_copy", ours, [&] { return seconds_of([&] { copy.on_all_threads(); }); });
  state.SetBytesProcessed(state.iterations() * bytes);
}

template <class Weight>
using Casting = zc::Policies<zc::Precision<Weight>, zc::Storage<zc::CastOnGather>, zc::Sharding<zc::Zero3>>;

/// A step's second commit adds 16-bit gradients to the fp32 sums, and measures those. The first widens nothing.
template <class Weight>
void widen(benchmark::State& state) {
  Trainee<Casting<Weight>> ours;
  against_copy(state, (2 + 4 + 4) * size, [&] {
    ours.write_in_place();
    const double seconds = ours.write_in_place();
    ours.optimizer().discard_gradients();
    return seconds;
  });
}

/// A gather rounds fp32 masters.
template <class Weight>
void narrow(benchmark::State& state) {
  Trainee<Casting<Weight>> ours;
  against_copy(state, (4 + 2) * size, [&] {
    const double seconds = seconds_of([&] { ours.optimizer().gather(zc::UnitId(0)).release(); });
    ours.optimizer().discard_gradients();  // so that nothing is kept for the next gather
    return seconds;
  });
}

void norm(benchmark::State& state) {
  Trainee<Bf16<>> ours;
  against_copy(state, 2 * size, [&] {
    ours.write_in_place();
    return seconds_of([&] { ours.optimizer().prepare_step().skip(); });
  });
}

/// It reads the sums, and rewrites the rest of the state.
template <class... Slots>
void update(benchmark::State& state) {
  Trainee<Bf16<Slots...>> ours;
  const zc::MemoryUsage memory = ours.optimizer().memory();
  against_copy(state, 2 * memory.state_bytes() - memory.bytes(zc::MemoryKind::gradients), [&] {
    ours.hand_over();
    zc::PreparedStep prepared = ours.optimizer().prepare_step();
    return seconds_of([&] { require_applied(prepared.apply()); });
  });
}

BENCHMARK(widen<zc::bf16>)->Name("conversion/from_bf16")->Apply(in_rounds);
BENCHMARK(widen<zc::f16>)->Name("conversion/from_f16")->Apply(in_rounds);
BENCHMARK(narrow<zc::bf16>)->Name("conversion/to_bf16")->Apply(in_rounds);
BENCHMARK(narrow<zc::f16>)->Name("conversion/to_f16")->Apply(in_rounds);
BENCHMARK(norm)->Apply(in_rounds);
BENCHMARK(update<>)->Name("update/AdamW")->Apply(in_rounds);
BENCHMARK(update<zc::Update<zc::Adam>>)->Name("update/Adam")->Apply(in_rounds);
BENCHMARK(update<zc::Update<zc::Sgd>>)->Name("update/Sgd")->Apply(in_rounds);
BENCHMARK(update<zc::Update<zc::Lion>>)->Name("update/Lion")->Apply(in_rounds);
BENCHMARK(update<zc::Storage<zc::Fp32Master>>)->Name("update/AdamW/Fp32Master")->Apply(in_rounds);
BENCHMARK(update<zc::Storage<zc::CastOnGather>, zc::Sharding<zc::Zero3>>)
    ->Name("update/AdamW/CastOnGather")
    ->Apply(in_rounds);
BENCHMARK(update<zc::Storage<zc::SplitMaster, zc::CompactMoments>>)
    ->Name("update/AdamW/CompactMoments")
    ->Apply(in_rounds);

}  // namespace
}  // namespace bench
