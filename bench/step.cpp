// A whole step on one rank: handing over gradients with `add`, the norm, clipping and the update.

#include "bench/trainee.hpp"
#include "examples/policies/ada_belief.hpp"

namespace bench {
namespace {

using TenBytes = zc::Policies<zc::Storage<zc::SplitMaster, zc::CompactMoments>>;  // the default master and sums
using EightBytes = Bf16<zc::Storage<zc::SplitMaster, zc::CompactMoments>>;
using SevenBytes = Bf16<zc::Storage<zc::Split24Master, zc::CompactMoments>>;
using SixBytes = Bf16<zc::Storage<zc::NoMaster, zc::CompactMoments>>;

BENCHMARK(step<zc::Policies<>>)->Name("step/bf16/fp32_sums")->Apply(in_rounds);  // the default policies
BENCHMARK(step<TenBytes>)->Name("step/bf16/fp32_sums/CompactMoments")->Apply(in_rounds);
BENCHMARK(step<Bf16<>>)->Name("step/bf16")->Apply(in_rounds);
BENCHMARK(step<Bf16<zc::Storage<zc::Fp32Master>>>)->Name("step/bf16/Fp32Master")->Apply(in_rounds);
BENCHMARK(step<EightBytes>)->Name("step/bf16/CompactMoments")->Apply(in_rounds);
BENCHMARK(step<SevenBytes>)->Name("step/bf16/Split24Master")->Apply(in_rounds);
BENCHMARK(step<SixBytes>)->Name("step/bf16/NoMaster")->Apply(in_rounds);
BENCHMARK(step<zc::Policies<zc::Precision<zc::f16, zc::f16>>>)->Name("step/f16")->Apply(in_rounds);

template <class P>
void on_instruction_set(benchmark::State& state, zc::InstructionSet set) {
  Trainee<P> ours({}, {.max_grad_norm = 1.0, .instruction_set = set});
  against_the_limit(state, ours);
}

[[maybe_unused]] const bool each_instruction_set = [] {
  for (const zc::InstructionSet set : zc::available_instruction_sets()) {
    const auto add = [&](const std::string& name, auto* run) {
      benchmark::RegisterBenchmark((name + "/" + to_string(set)).c_str(), run, set)->Apply(in_rounds);
    };
    add("step/bf16/fp32_sums", on_instruction_set<zc::Policies<>>);
    add("step/bf16/fp32_sums/CompactMoments", on_instruction_set<TenBytes>);
    add("step/bf16", on_instruction_set<Bf16<>>);
    add("step/bf16/CompactMoments", on_instruction_set<EightBytes>);
    add("step/bf16/Split24Master", on_instruction_set<SevenBytes>);
    add("step/bf16/NoMaster", on_instruction_set<SixBytes>);
  }
  return true;
}();

template <class Ours, class Baseline>
void speed(benchmark::State& state, Trainee<Ours>&& ours, Trainee<Baseline>&& baseline) {
  compare(
      state, "relative_speed", [&] { return ours.step(); }, [&] { return baseline.step(); });
}

void own_rule_against_adamw(benchmark::State& state) {
  speed(state, Trainee<Bf16<zc::Update<AdaBelief>>>(), Trainee<Bf16<>>());
}
BENCHMARK(own_rule_against_adamw)->Apply(in_rounds);

/// Clipped this hard, the gradients' squares, and so all second moments, are denormal.
void denormal_moments_against_normal(benchmark::State& state) {
  speed(state, Trainee<Bf16<>>({}, {.max_grad_norm = 1e-15}), Trainee<Bf16<>>());
}
BENCHMARK(denormal_moments_against_normal)->Apply(in_rounds);

/// Against one parameter of as many elements.
template <class P>
void small_parameters(benchmark::State& state) {
  speed(state, Trainee<P>({.elements = 1000, .parameters = 100, .units = 100}), Trainee<P>({.elements = 10'000'000}));
}
BENCHMARK(small_parameters<zc::Policies<>>)->Name("small_parameters/bf16/fp32_sums")->Apply(in_rounds);
BENCHMARK(small_parameters<Bf16<>>)->Name("small_parameters/bf16")->Apply(in_rounds);

}  // namespace
}  // namespace bench
