// Two ranks fit 64 weights, all sharded. To build it: g++ -std=c++20 -Iinclude examples/quickstart.cpp
#include <algorithm>
#include <cmath>
#include <iostream>
#include <zerocore/zerocore.hpp>

namespace zc = zerocore;

struct Net {
  zc::UnitId layer;
  zc::ParamId weight;

  void describe(zc::Manifest& manifest) {
    layer = manifest.add_unit("layer");
    weight = manifest.add(layer, {.name = "weight", .shape = {8, 8}});
  }
  void initialize(zc::ParamId, std::int64_t /*offset*/, std::span<float> out) { std::ranges::fill(out, 0.0F); }
};

using Policies = zc::Policies<zc::Precision<zc::bf16>, zc::Sharding<zc::Zero3>, zc::Comm<zc::ThreadComm>>;

int main() {
  float learned = 0;
  zc::run_on_threads(2, [&](zc::ThreadComm comm) {
    Net net;
    zc::ShardedOptimizer<Net, Policies> opt(net, {.groups = {{.lr = 0.1}}, .max_grad_norm = 1.0}, comm);
    const float target = comm.rank() == 0 ? 2 : 4;  // each rank's own data; its loss is (w - target)² / 2

    for (int step = 0; step < 200; ++step) {
      auto pass = opt.begin_pass();
      {
        auto weights = opt.gather(net.layer);  // whole, for as long as the handle lives
        auto gradients = pass.open(net.layer);
        std::ranges::transform(weights.view<zc::bf16>(net.weight), gradients.view<zc::bf16>(net.weight).begin(),
                               [&](zc::bf16 w) { return zc::bf16((float(w) - target) * opt.loss_scale()); });
        gradients.commit();
      }
      pass.finish();
      const zc::StepResult result = opt.step();  // the mean over ranks, clipped, through AdamW
      if (!result.applied()) std::cerr << result << '\n';
    }
    const std::vector<float> weights = opt.read(net.weight);
    if (comm.rank() == 0) learned = weights.back();
  });
  std::cout << "The ranks want 2 and 4, and settle on " << learned << '\n';
  return std::abs(learned - 3) < 0.05 ? 0 : 1;
}
