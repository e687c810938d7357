// Trains a model with tied, frozen, fp32 and unused parameters on two ranks. Expected values are in closed form.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <vector>
#include <zerocore/zerocore.hpp>

namespace zc = zerocore;

#if ZEROCORE_VERSION < 10000 || ZEROCORE_VERSION_MAJOR < 1 || ZEROCORE_VERSION_MINOR < 0 || ZEROCORE_VERSION_PATCH < 0
#error "this needs zerocore 1.0"
#endif

void check(bool holds, const char* claim) {
  if (!holds) throw std::logic_error(std::string("expected that ") + claim);
}

template <class Error>
Error thrown_by(auto call) try {
  call();
  throw std::logic_error("expected an error");
} catch (const Error& error) {
  return error;
}

struct Net {
  zc::UnitId embedding, block;
  zc::ParamId table, positions, weight, gain, spare;

  void describe(zc::Manifest& manifest) {
    embedding = manifest.add_unit("embedding");
    table = manifest.add(embedding, {"table", {32, 8}});
    positions = manifest.add(embedding, {.name = "positions", .shape = {32, 8}, .trainable = false});
    block = manifest.add_unit("block");
    weight = manifest.add(block, {.name = "weight", .shape = {16, 16}});
    gain = manifest.add(block, {"gain", {256}, /*group=*/1, /*trainable=*/true, /*keep_fp32=*/true});
    spare = manifest.add(block, {.name = "spare", .shape = {256}});
    manifest.alias("head", table);
  }
  static void initialize(zc::ParamId, std::int64_t, std::span<float> out) { std::ranges::fill(out, 1.0F); }
};

bool all_are(const auto& values, float expected) {
  return !values.empty() && std::ranges::all_of(values, [=](auto value) { return float(value) == expected; });
}

// Every gradient is rank + 1, so 1.5 in the mean. The tied table gets it twice.
template <class T>
void backward(zc::OptimizerBase& opt, const Net& net) {
  const float value = float(opt.rank() + 1) * opt.loss_scale();
  zc::Pass pass = opt.begin_pass();
  for (const char* name : {"head", "table"}) {
    zc::Gradients gradients = pass.open(net.embedding);
    std::ranges::fill(gradients.view<T>(*opt.manifest().find(name)), T(value));
    gradients.commit();
  }
  zc::Gradients gradients = pass.open(net.block);
  gradients.add(net.weight, std::vector(256, T(value)));
  gradients.add(net.gain, std::vector(256, value));
  std::ranges::fill(gradients.view<T>(net.spare), T(value));
  gradients.mark_unused(net.spare);
  gradients.commit();
  pass.finish();
}

void train_in_bf16(zc::ThreadComm comm) {
  using Policies = zc::Policies<zc::Sharding<zc::Zero3>, zc::Update<zc::Sgd>, zc::Comm<zc::ThreadComm>>;
  Net net;
  zc::ShardedOptimizer<Net, Policies> opt(
      net, {.groups = {{.lr = 0.5, .weight_decay = 0.25}, {0.25}}, .timeout = std::chrono::minutes(1)}, comm);

  const zc::MemoryUsage memory = opt.memory();  // a rank holds 128 elements of each parameter
  check(memory.bytes(zc::MemoryKind::weights) == 128L * (4 * 2 + 4), "four weights are bf16 and one is fp32");
  check(memory.state_bytes() == 128L * (3 * 12 + 12 + 2), "a trainable element takes 12 bytes");
  check(zc::plan<Policies>(opt.manifest(), 2).state_bytes() == 128L * 50, "the plan says the same");

  backward<zc::bf16>(opt, net);
  backward<zc::bf16>(opt, net);
  const zc::StepResult result = opt.step({.gradient_factor = 0.5, .diagnostics = true});
  check(result.applied() && std::abs(result.grad_norm() - 16 * std::sqrt(13.5)) < 1e-4, "the norm counts a tie once");
  check(std::abs(result.grad_norm(net.table) - 48) < 1e-4 && result.zero_share(net.table) == 0, "ties are summed");
  check(std::ranges::equal(result.without_gradient(), std::vector{net.spare}), "the spare is listed");
  check(all_are(opt.read(net.table), -0.625F) && all_are(opt.read(net.gain), 0.625F), "each group has its settings");
  check(all_are(opt.read(net.spare), 1) && all_are(opt.read(net.positions), 1), "the others are untouched");

  backward<zc::bf16>(opt, net);
  check(opt.prepare_step().skip().outcome() == zc::StepOutcome::vetoed, "a step can be vetoed");
  backward<zc::bf16>(opt, net);
  const zc::StepResult dropped = comm.rank() == 0 ? opt.discard_gradients() : opt.step();
  check(dropped.outcome() == zc::StepOutcome::discarded, "one rank discards for all");

  opt.freeze(net.weight);
  opt.write(net.gain, std::vector(256, 8.0F));
  opt.group(1).lr = 2;
  backward<zc::bf16>(opt, net);
  zc::PreparedStep prepared = opt.prepare_step({/*gradient_factor=*/2, /*diagnostics=*/false});
  check(prepared.preview().applied() && std::abs(prepared.grad_norm() - 16 * std::sqrt(45)) < 1e-4,
        "frozen is ignored");
  check(prepared.apply().applied() && opt.step_count(net.gain) == 2 && opt.step_count(net.weight) == 1, "steps count");
  opt.unfreeze(net.weight);

  zc::Weights weights = opt.gather(net.block);
  check(all_are(weights.view<zc::bf16>(net.weight), 0.125F) && !opt.frozen(net.weight), "the frozen weight stayed");
  check(all_are(weights.view<float>(net.gain), 2), "the written gain moved at its new rate");
  thrown_by<zc::UsageError>([&] { (void)weights.view<zc::bf16>(net.gain); });
  weights.release();
  opt.barrier(std::chrono::minutes(1));
}

void stall_in_f16(zc::ThreadComm comm) {
  using Policies = zc::Policies<zc::Precision<zc::f16>, zc::Comm<zc::ThreadComm>>;
  const zc::Options<zc::AdamW::Hyper> options{.groups = {{1e-3, 0.9, 0.999, 1e-8, 0.01}, {}}, .skip_limit = 1};
  Net net;
  zc::ShardedOptimizer<Net, Policies> opt(net, options, comm, zc::DynamicScale({.initial = 65536, .min = 32768}));
  backward<zc::f16>(opt, net);
  const zc::StepResult result = opt.step();
  check(result.outcome() == zc::StepOutcome::overflowed && result.loss_scale() == 65536, "65536 overflows f16");
  check(std::ranges::equal(result.non_finite(), std::vector{net.table, net.weight}), "the f16 gradients are named");
  check(opt.policy<zc::DynamicScale>().scale() == 32768, "the scale is halved");
  backward<zc::f16>(opt, net);
  const auto stalled = thrown_by<zc::TrainingStalled>([&] { opt.step(); });
  check(stalled.cause() == zc::StallCause::scale_at_floor, "the scale can go no lower");
}

int main() try {
  zc::run_on_threads(2, train_in_bf16);
  zc::run_on_threads(2, stall_in_f16);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
