#include <chrono>
#include <memory>
#include <set>

#include "policies/flat_model.hpp"

namespace {

/// What a rank has sent of weights and gradients. Agreement's messages are too short to count.
struct Traffic {
  int exchanges = 0;
  std::int64_t bytes = 0;
  std::set<int> peers{};
};

struct CountingComm : zc::ThreadComm {
  Traffic* traffic;

  auto start(const zc::Exchange& exchange) {
    const std::int64_t before = traffic->bytes;
    for (const zc::Message& message : exchange.sends) {
      if (message.bytes < 512) continue;
      traffic->bytes += message.bytes;
      traffic->peers.insert(message.peer);
    }
    traffic->exchanges += traffic->bytes > before ? 1 : 0;
    return ThreadComm::start(exchange);
  }
};

/// Any strategy, in one type.
struct AnyStrategy {
  std::function<zc::ShardPlan(const zc::ShardContext&)> plan;

  template <class S>
  static AnyStrategy of(S strategy) {
    return {[=](const zc::ShardContext& chunk) { return strategy.plan(chunk); }};
  }
};

using Counted =
    zc::Policies<zc::Precision<float>, zc::Update<zc::Sgd>, zc::Comm<CountingComm>, zc::Sharding<AnyStrategy>>;

/// On 4 ranks, with three tensors in one chunk. `body` sees the traffic since construction.
void on_four_ranks(const AnyStrategy& strategy, const std::function<void(zc::OptimizerBase&, const Traffic&)>& body) {
  zc::run_on_threads(4, [&](zc::ThreadComm comm) {
    Traffic traffic;
    Flat model{{2048, 512, 1024}};
    zc::ShardedOptimizer<Flat, Counted> opt(model, {.groups = {{.lr = 1}}}, CountingComm{comm, &traffic}, strategy);
    traffic = {};
    body(opt, traffic);
  });
}

void give_rank(zc::OptimizerBase& opt) {
  const auto value = static_cast<float>(opt.rank());
  give(opt, {std::vector(2048, value), std::vector(512, value), std::vector(1024, value)});
}

/// Equal layers, of four tensors each.
zc::Manifest layers(int count, std::int64_t elements) {
  zc::Manifest manifest;
  for (int layer = 0; layer < count; ++layer) {
    const zc::UnitId unit = manifest.add_unit(std::to_string(layer));
    for (int i = 0; i < 4; ++i) manifest.add(unit, {std::to_string(4 * layer + i), {elements / count / 4}});
  }
  return manifest;
}

}  // namespace

TEST_CASE("TensorShard moves a chunk of many tensors in one collective") {
  on_four_ranks(AnyStrategy::of(zc::TensorShard{}), [](zc::OptimizerBase& opt, const Traffic& traffic) {
    give_rank(opt);
    opt.step();
    CHECK(traffic.exchanges == 2);  // one gather and one reduction
    CHECK(opt.read(zc::ParamId(1)) == std::vector(512, -1.5F));
  });
}

TEST_CASE("HybridShard leaves its group only at the step") {
  on_four_ranks(AnyStrategy::of(zc::HybridShard(2)), [](zc::OptimizerBase& opt, const Traffic& traffic) {
    CHECK(opt.memory().bytes(zc::MemoryKind::weights) == 3584 / 2 * sizeof(float));
    give_rank(opt);
    CHECK(traffic.peers == std::set{opt.rank() ^ 1});
    opt.step();
    CHECK(traffic.peers == std::set{opt.rank() ^ 1, opt.rank() ^ 2});
    CHECK(opt.read(zc::ParamId(1)) == std::vector(512, -1.5F));
  });
  CHECK_THROWS_WITH_AS(on_four_ranks(AnyStrategy::of(zc::HybridShard(3)), {}), doctest::Contains("does not divide"),
                       zc::UsageError);
}

TEST_CASE("on two nodes a rank sends gradients only inside its own and to one rank of the other, as plan says") {
  zc::run_on_threads(6, [](zc::ThreadComm comm) {
    Traffic traffic;
    Flat model{{3072}};
    const zc::Options<zc::Sgd::Hyper> options{.groups = {{.lr = 1}}, .ranks_per_node = 3};
    const AnyStrategy strategy = AnyStrategy::of(zc::Zero2{});
    zc::ShardedOptimizer<Flat, Counted> opt(model, options, CountingComm{comm, &traffic}, strategy);
    traffic = {};
    give(opt, {std::vector(3072, static_cast<float>(comm.rank()))});
    const int first = comm.rank() / 3 * 3;
    CHECK(traffic.peers ==
          std::set{first + (comm.rank() + 1) % 3, first + (comm.rank() + 2) % 3, (comm.rank() + 3) % 6});
    opt.step();
    const zc::Plan plan = zc::plan<Counted>(opt.manifest(), 6, options, strategy);
    CHECK(plan.sent_bytes() == traffic.bytes);
    CHECK(plan.total_bytes() + 256 >= opt.memory().total_bytes());
    CHECK(opt.read(zc::ParamId(0)) == std::vector(3072, -2.5F));
  });
}

TEST_CASE("quantised, a step sends what plan says, which at stage 2 is under 9 bits for each parameter") {
  struct Square {
    static void describe(zc::Manifest& manifest) { manifest.add(manifest.add_unit("all"), {"w", {128, 128}}); }
    static void initialize(zc::ParamId, std::int64_t, std::span<float> out) { std::ranges::fill(out, 0); }
  };
  const auto bits_sent = [](const AnyStrategy& strategy, int ranks_per_node, int bits) {
    const zc::Options<zc::Sgd::Hyper> options{
        .ranks_per_node = ranks_per_node, .gradient_bits = bits, .weight_bits = bits};
    double sent = 0;
    zc::run_on_threads(4, [&](zc::ThreadComm comm) {
      Traffic traffic;
      Square model;
      zc::ShardedOptimizer<Square, Counted> opt(model, options, CountingComm{comm, &traffic}, strategy);
      traffic = {};
      opt.gather(zc::UnitId(0)).release();
      give(opt, {std::vector(std::size_t{128} * 128, 1.0F)});
      opt.step();
      const zc::Plan plan = zc::plan<Counted>(opt.manifest(), 4, options, strategy);
      CHECK(plan.sent_bytes() == traffic.bytes);
      CHECK(plan.state_bytes() == opt.memory().state_bytes());
      CHECK(plan.total_bytes() + 256 >= opt.memory().total_bytes());
      if (comm.rank() == 0) sent = static_cast<double>(traffic.bytes) * 8 / (128 * 128);
    });
    return sent;
  };
  // A block of 64 codes has a scale of 16 bits. In one level a rank sends all but its own quarter.
  CHECK(bits_sent(AnyStrategy::of(zc::Zero2{}), 0, 4) == 0.75 * 8.5);
  CHECK(bits_sent(AnyStrategy::of(zc::Zero1{}), 1, 8) == 0.75 * 16.5);
  CHECK(bits_sent(AnyStrategy::of(zc::Replicated{}), 0, 4) == 0.75 * 8.5);
  CHECK(bits_sent(AnyStrategy::of(zc::Zero3{}), 0, 4) == 0.75 * (4.25 + 2 * 8.25));
  // What stays in a node of two ranks is fp32.
  CHECK(bits_sent(AnyStrategy::of(zc::Zero2{}), 2, 4) == 0.5 * 32 + 0.25 * 4.25 + 0.75 * 4.25);
  CHECK(bits_sent(AnyStrategy::of(zc::HybridShard(2)), 2, 4) == 3 * 0.5 * 32 + 2 * 0.25 * 4.25);
}

TEST_CASE("plan gives what a run holds and sends") {
  // The ZeRO paper's volumes, as multiples of the model, of which a rank sends all but its own quarter.
  const std::vector<std::pair<AnyStrategy, double>> cases{
      {AnyStrategy::of(zc::Replicated{}), 2 * 0.75},  {AnyStrategy::of(zc::Zero1{}), 2 * 0.75},
      {AnyStrategy::of(zc::Zero2{}), 2 * 0.75},       {AnyStrategy::of(zc::Zero3{}), 3 * 0.75},
      {AnyStrategy::of(zc::TensorShard{}), 3 * 0.75}, {AnyStrategy::of(zc::HybridShard(2)), 3 * 0.5 + 0.5}};
  for (const auto& expected : cases) {
    on_four_ranks(expected.first, [&](zc::OptimizerBase& opt, const Traffic& traffic) {
      opt.gather(zc::UnitId(0)).release();
      give_rank(opt);
      opt.step();
      const zc::Plan plan = zc::plan<Counted>(opt.manifest(), 4, {}, expected.first);
      CHECK(static_cast<double>(traffic.bytes) == expected.second * 3584 * sizeof(float));
      CHECK(plan.sent_bytes() == traffic.bytes);
      CHECK(plan.state_bytes() == opt.memory().state_bytes());
      CHECK(plan.total_bytes() + 256 >= opt.memory().total_bytes());  // it leaves out the statistics
    });
  }
}

TEST_CASE("plan gives the ZeRO paper's figures for 7.5 billion parameters on 64 ranks") {
  using P = zc::Policies<zc::Precision<zc::f16, zc::f16>, zc::Sharding<zc::ZeroStage>>;
  const zc::Manifest manifest = layers(60, 7'500'000'000);
  const auto gigabytes = [&](int stage) {
    return static_cast<double>(zc::plan<P>(manifest, 64, {}, zc::ZeroStage(stage)).state_bytes()) / 1e9;
  };
  CHECK(gigabytes(0) == doctest::Approx(120).epsilon(0.002));
  CHECK(gigabytes(1) == doctest::Approx(31.4).epsilon(0.002));
  CHECK(gigabytes(2) == doctest::Approx(16.6).epsilon(0.003));
  CHECK(gigabytes(3) == doctest::Approx(1.88).epsilon(0.002));
}

TEST_CASE("plan tells the device's memory from the host's, without a device") {
  using P = zc::Policies<zc::Device<zc::PlannedGpu>, zc::Placement<zc::CpuPlacement>, zc::Precision<zc::f16>>;
  const zc::Plan plan = zc::plan<P>(layers(2, 1 << 20), 4);
  CHECK(plan.bytes(zc::MemoryKind::weights, zc::Memory::device) == 2 << 20);
  CHECK(plan.bytes(zc::MemoryKind::moments, zc::Memory::host) == (8 << 20) / 4);
  CHECK(plan.bytes(zc::MemoryKind::moments, zc::Memory::device) == 0);
}
