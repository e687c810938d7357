// Writes a policy for each open slot, checks them, and compares a run that uses them all with scalar code.
#include <algorithm>
#include <array>
#include <cmath>
#include <iostream>
#include <zerocore/testing.hpp>
#include <zerocore/zerocore.hpp>

namespace zc = zerocore;

void check(bool holds, const char* claim) {
  if (!holds) throw std::logic_error(std::string("expected that ") + claim);
}

struct FallingScale {
  float value = 32768;
  float scale() const { return value; }
  void update(const zc::ScaleFeedback& feedback) { value = feedback.overflowed() ? std::max(value / 16, 1.0F) : value; }
  void fields(zc::Fields& fields) { fields.add("value", value); }
};

struct L1Norm {
  double measure(const zc::GradientPiece& piece) const { return piece.sum_of_magnitudes; }
  double combine(double a, double b) const { return a + b; }
  double finish(double total) const { return total; }
};

struct Adagrad {
  struct Hyper {
    double lr = 0.01;
    void fields(zc::Fields& fields) { fields.add("lr", lr, {.min = 0}); }
  };
  struct Coefficients {
    float rate;
  };
  static constexpr std::array moments{zc::Moment{.name = "sum", .squared = true}};

  Coefficients prepare(const zc::UpdateContext<Hyper>& context) const {
    return {float(context.hyper.lr / double(context.step))};
  }
  template <class V>
  ZEROCORE_KERNEL static void apply(const Coefficients& c, zc::UpdateBlock<V, 1>& block) {
    block.moment[0] += block.gradient * block.gradient;
    block.weight -= select(block.moment[0] > 0.0F, c.rate * block.gradient / sqrt(block.moment[0]), 0.0F);
  }
};

struct NegatedMaster {
  using Element = float;
  template <class V, class Weight>
  ZEROCORE_KERNEL static V load(zc::MasterBlock<V, Weight, Element> block) {
    return -V::load(block.elements);
  }
  template <class V, class Weight>
  ZEROCORE_KERNEL static V store(zc::MasterBlock<V, Weight, Element> block, const V& masters) {
    (-masters).store(block.elements);
    return masters;
  }
};

struct NegatedMoments {
  using Element = float;
  template <class V>
  ZEROCORE_KERNEL static V load(zc::MomentBlock<V, Element> block) {
    return -V::load(block.elements);
  }
  template <class V>
  ZEROCORE_KERNEL static void store(zc::MomentBlock<V, Element> block, const V& values) {
    (-values).store(block.elements);
  }
};

struct ShardInPairs {
  zc::ShardPlan plan(const zc::ShardContext& chunk) const { return {.stage = 3, .shards = chunk.ranks % 2 ? 1 : 2}; }
};

struct FirstOnDevice {
  zc::Memory place(const zc::ChunkInfo& chunk) { return chunk.index == 0 ? zc::Memory::device : zc::Memory::host; }
  std::vector<zc::ChunkMove> rebalance(const zc::PlacementContext& context) {
    if (context.chunks.empty() || context.spare_bytes >= 0) return {};
    return {{context.chunks.front().index, zc::Memory::host}};
  }
};

struct StepCounter {
  int begun = 0, ended = 0;
  void begin(const zc::Event& event) { begun += event.activity == zc::Activity::step; }
  void end(const zc::Event& event) { ended += event.activity == zc::Activity::step; }
};

struct CountingComm {
  zc::ThreadComm inner;
  std::int64_t sent_bytes = 0;
  int rank() const { return inner.rank(); }
  int size() const { return inner.size(); }
  auto start(const zc::Exchange& exchange) {
    for (const zc::Message& message : exchange.sends) sent_bytes += message.bytes;
    return inner.start(exchange);
  }
};

struct Net {
  zc::UnitId layer;
  zc::ParamId weight;
  void describe(zc::Manifest& manifest) {
    weight = manifest.add(layer = manifest.add_unit("layer"), {"weight", {256}});
  }
  void initialize(zc::ParamId, std::int64_t, std::span<float> out) { std::ranges::fill(out, 1.0F); }
};

using Own = zc::Policies<zc::Precision<zc::f16, float>, zc::Scaler<FallingScale>, zc::Norm<L1Norm>, zc::Update<Adagrad>,
                         zc::Storage<NegatedMaster, NegatedMoments>, zc::Sharding<ShardInPairs>,
                         zc::Placement<FirstOnDevice>, zc::Observer<StepCounter>, zc::Comm<CountingComm>>;

void train(zc::ThreadComm comm) {
  zc::testing::check_communicator(CountingComm{comm});
  Net net;
  zc::ShardedOptimizer<Net, Own> opt(net, {{{0.5}}, /*max_grad_norm=*/1000.0}, CountingComm{comm});
  double expected = 1, sum = 0;
  for (int step = 0; step < 5; ++step) {
    zc::Pass pass = opt.begin_pass();
    zc::Gradients gradients = pass.open(net.layer);
    const float local = float(2 + step + 2 * comm.rank());
    std::ranges::fill(gradients.view<zc::f16>(net.weight), zc::f16(local * opt.loss_scale()));
    gradients.commit();
    pass.finish();
    const zc::StepResult result = opt.step();
    check(result.applied() == (step > 0), "only the first step overflows");
    if (step == 0) continue;
    const double mean = 3 + step, norm = 256 * mean, clipped = mean * std::min(1.0, 1000 / norm);
    sum += clipped * clipped;
    expected -= 0.5 / step * clipped / std::sqrt(sum);
    check(std::abs(result.grad_norm() - norm) < 1e-2 && result.loss_scale() == 2048, "the norm and scale are ours");
  }
  for (const float weight : opt.read(net.weight)) check(std::abs(weight - expected) < 1e-5, "the update is ours");
  check(opt.policy<StepCounter>().begun == 5 && opt.policy<StepCounter>().ended == 5, "the observer hears each step");
  check(opt.policy<CountingComm>().sent_bytes >= 5L * 128 * 2, "gradients go through our communicator");
}

int main() try {
  zc::testing::check_loss_scaler(FallingScale{});
  zc::testing::check_norm_reducer(L1Norm{});
  zc::testing::check_update_rule(Adagrad{}, {.lr = 0.5});
  zc::testing::check_master_storage<NegatedMaster, zc::f16>(0);
  zc::testing::check_moment_storage<NegatedMoments>(0);
  zc::testing::check_shard_strategy(ShardInPairs{}, {1, 2, 3, 4});
  zc::testing::check_placement(FirstOnDevice{});
  StepCounter counter;
  zc::testing::check_observer(counter);
  zc::run_on_threads(2, train);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
