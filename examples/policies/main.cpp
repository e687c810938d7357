// Checks six policies of our own making, and then trains with all of them at once, on two ranks.

#include <algorithm>
#include <iostream>

#include <zerocore/testing.hpp>
#include <zerocore/zerocore.hpp>

#include "ada_belief.hpp"
#include "bf16_moments.hpp"
#include "headroom_scale.hpp"
#include "keep_small_whole.hpp"
#include "partial_offload.hpp"
#include "weighted_norm.hpp"

namespace zc = zerocore;

/// The loss is the squared distance of every weight from 1.
struct Bowl {
  zc::ParamId table, bias;

  void describe(zc::Manifest& m) {
    table = m.add(m.add_unit("embedding"), {.name = "table", .shape = {64, 32}});
    bias = m.add(m.add_unit("head"), {.name = "bias", .shape = {32}});
  }
  static void initialize(zc::ParamId, std::int64_t, std::span<float> out) { std::ranges::fill(out, -1.0F); }
};

using Own = zc::Policies<zc::Precision<zc::f16>, zc::Comm<zc::ThreadComm>, zc::Storage<zc::Fp32Master, Bf16Moments>,
                         zc::Placement<PartialOffload>, zc::Sharding<KeepSmallWhole>, zc::Scaler<HeadroomScale>,
                         zc::Norm<WeightedNorm>, zc::Update<AdaBelief>>;

/// Returns the largest distance that is left.
float train(zc::ThreadComm comm) {
  Bowl bowl;
  const WeightedNorm norm{[&](zc::ParamId param) { return param == bowl.table ? 0.1 : 1.0; }};
  zc::ShardedOptimizer<Bowl, Own> opt(bowl, {.groups = {{.lr = 0.02, .beta2 = 0.99}}, .max_grad_norm = 20}, comm, norm,
                                      PartialOffload(0.5), KeepSmallWhole{1000});
  float distance = 0;
  for (int step = 0; step <= 300; ++step) {
    distance = 0;
    auto pass = opt.begin_pass();
    for (const zc::ParamId param : {bowl.bias, bowl.table}) {
      const auto weights = opt.gather(opt.manifest().unit(param));
      auto gradients = pass.open(weights.unit());
      std::ranges::transform(weights.view<zc::f16>(param), gradients.view<zc::f16>(param).begin(), [&](zc::f16 weight) {
        distance = std::max(distance, std::abs(float(weight) - 1));
        return zc::f16(2 * (float(weight) - 1) * opt.loss_scale());
      });
      gradients.commit();
    }
    pass.finish();
    const zc::StepResult result = opt.step();
    if (comm.rank() == 0 && step % 100 == 0) std::cout << "distance " << distance << ", " << result << '\n';
  }
  return distance;
}

int main() {
  zc::testing::check_moment_storage<Bf16Moments>(0x1p-8);
  zc::testing::check_placement(PartialOffload(0.5));
  zc::testing::check_shard_strategy(KeepSmallWhole{});
  zc::testing::check_loss_scaler(HeadroomScale{});
  zc::testing::check_norm_reducer(WeightedNorm{[](zc::ParamId param) { return param.index() == 0 ? 0.1 : 1.0; }});
  zc::testing::check_update_rule(AdaBelief{});

  zc::run_on_threads(2, [](zc::ThreadComm comm) {
    if (!(train(comm) < 0.01F)) throw std::runtime_error("the weights did not reach the bottom of the bowl");
  });
}
