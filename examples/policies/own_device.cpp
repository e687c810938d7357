// Checks a device of our own making, and then trains on it: with the state in its memory, and with it offloaded.

#include <algorithm>
#include <cmath>
#include <iostream>
#include <stdexcept>
#include <vector>

#include <zerocore/testing.hpp>
#include <zerocore/zerocore.hpp>

#include "threaded_device.hpp"

namespace zc = zerocore;

/// The loss is the squared distance of every weight from 1.
struct Table {
  zc::ParamId weight;

  void describe(zc::Manifest& m) { weight = m.add(m.add_unit("table"), {.name = "weight", .shape = {300, 70}}); }
  static void initialize(zc::ParamId, std::int64_t offset, std::span<float> out) {
    for (float& value : out) value = std::sin(static_cast<float>(offset++));
  }
};

template <class Placement>
std::vector<float> train_table(ThreadedDevice device) {
  using P =
      zc::Policies<zc::Precision<float>, zc::Update<zc::Sgd>, zc::Device<ThreadedDevice>, zc::Placement<Placement>>;
  Table table;
  zc::ShardedOptimizer<Table, P> opt(table, {.groups = {{.lr = 0.25}}, .max_grad_norm = 100}, device);
  for (int step = 0; step < 30; ++step) {
    auto pass = opt.begin_pass();
    {
      const zc::Weights weights = opt.gather(opt.manifest().unit(table.weight));
      zc::Gradients gradients = pass.open(weights.unit());
      // As on a GPU, the model only queues its work. The optimizer's own work on these buffers waits for it.
      device.enqueue(zc::StreamRole::compute,
                     [from = weights.view<float>(table.weight), to = gradients.view<float>(table.weight)] {
                       std::ranges::transform(from, to.begin(), [](float weight) { return 2 * (weight - 1); });
                     });
      gradients.commit();
    }
    pass.finish();
    const zc::StepResult result = opt.step();
    if (step % 10 == 0) std::cout << result << '\n';
  }
  return opt.read(table.weight);
}

int main() {
  ThreadedDevice device(64 << 20);
  zc::testing::check_device(device);

  const std::vector<float> on_device = train_table<zc::CudaPlacement>(device);
  if (on_device != train_table<zc::CpuPlacement>(device)) throw std::runtime_error("offloading changed the weights");
  if (!std::ranges::all_of(on_device, [](float weight) { return std::abs(weight - 1) < 1e-5F; }))
    throw std::runtime_error("the weights did not reach 1");
}
