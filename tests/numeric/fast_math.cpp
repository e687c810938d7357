// Built with -Ofast, under which estimates of a reciprocal would turn a zero moment into NaN.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <vector>
#include <zerocore/zerocore.hpp>

namespace {

namespace zc = zerocore;

struct Ones {
  static void describe(zc::Manifest& manifest) { manifest.add(manifest.add_unit("unit"), {"w", {64}}); }
  static void initialize(zc::ParamId, std::int64_t, std::span<float> out) { std::ranges::fill(out, 1.0F); }
};

/// Adam's first step moves a weight by the rate, or not at all where its gradient is zero. With eps = 0 that is 0 / 0.
bool steps_as_it_should(zc::InstructionSet set) {
  Ones model;
  using P = zc::Policies<zc::Storage<zc::SplitMaster, zc::CompactMoments>>;
  zc::ShardedOptimizer<Ones, P> opt(model, {.groups = {{.lr = 0.25, .weight_decay = 0}}, .instruction_set = set});
  const auto step = [&] {
    zc::Pass pass = opt.begin_pass();
    zc::Gradients gradients = pass.open(zc::UnitId(0));
    gradients.view<zc::bf16>(zc::ParamId(0))[0] = zc::bf16(2.0F);
    gradients.commit();
    pass.finish();
    return opt.step().applied();
  };
  if (!step()) return false;
  const std::vector<float> weights = opt.read(zc::ParamId(0));
  if (std::abs(weights[0] - 0.75F) > 1e-6F || std::ranges::count(weights, 1.0F) != 63) return false;
  opt.group(0).eps = 0;
  try {
    step();
  } catch (const zc::TrainingStalled&) {
    return true;
  }
  return false;
}

}  // namespace

int main() {
  for (const zc::InstructionSet set : zc::available_instruction_sets()) {
    if (steps_as_it_should(set)) continue;
    std::cerr << "the " << to_string(set) << " kernels are wrong under -Ofast\n";
    return 1;
  }
}
