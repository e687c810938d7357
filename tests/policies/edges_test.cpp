// A user's storage at every stage, calls from two threads, and sums over many ranks.
#include <atomic>
#include <future>
#include <thread>

#include "policies/flat_model.hpp"

namespace {

/// Keeps no weights, and rounds them towards zero.
struct Truncating : zc::CastOnGather {
  template <class V>
  ZEROCORE_KERNEL static typename V::Bits store(zc::MasterBlock<V, zc::bf16, Element> block, const V& master) {
    master.store(block.elements);
    return master.bits() >> 16;
  }
};

/// Stays in the first step that it hears of, until it is told to go on.
struct Lingering {
  std::promise<void>* inside;
  std::shared_future<void> go_on;

  void begin(const zc::Event& event) {
    if (event.activity != zc::Activity::step || inside == nullptr) return;
    std::exchange(inside, nullptr)->set_value();
    go_on.wait();
  }
  static void end(const zc::Event&) {}
};

}  // namespace

TEST_CASE("a storage that keeps no weights still decides their bits, at every stage") {
  using P =
      zc::Policies<zc::Storage<Truncating>, zc::Update<zc::Sgd>, zc::Comm<zc::ThreadComm>, zc::Sharding<zc::ZeroStage>>;
  for (int stage = 0; stage <= 3; ++stage) {
    zc::run_on_threads(2, [&](zc::ThreadComm comm) {
      Flat model{{300}};
      zc::ShardedOptimizer<Flat, P> opt(model, {}, comm, zc::ZeroStage(stage));
      const std::vector masters(300, 1 + 0x1.fp-8F);  // just short of the next bf16
      opt.write(zc::ParamId(0), masters);
      const zc::Weights weights = opt.gather(zc::UnitId(0));
      CHECK(std::ranges::all_of(weights.view<zc::bf16>(zc::ParamId(0)),
                                [](zc::bf16 weight) { return float(weight) == 1; }));
      CHECK(opt.read(zc::ParamId(0)) == masters);
    });
  }
}

TEST_CASE("a call that overlaps another thread's is refused, and disturbs nothing") {
  zc::run_on_threads(1, [](zc::ThreadComm comm) {
    std::promise<void> inside, go_on;
    Flat model{{1}};
    FlatOptimizer<zc::Observer<Lingering>> opt(model, {.groups = {{.lr = 1}}}, comm,
                                               Lingering{&inside, go_on.get_future()});
    give(opt, {{2}});
    auto stepping = std::async(std::launch::async, [&] { return opt.step(); });
    inside.get_future().wait();
    const auto two_threads = doctest::Contains("two threads called one optimizer at once");
    CHECK_THROWS_WITH_AS(opt.step(), two_threads, zc::UsageError);
    CHECK_THROWS_WITH_AS(give(opt, {{1}}), two_threads, zc::UsageError);
    CHECK_THROWS_WITH_AS(opt.write(zc::ParamId(0), std::vector{7.0F}), two_threads, zc::UsageError);
    CHECK_THROWS_WITH_AS(opt.barrier(), two_threads, zc::UsageError);
    go_on.set_value();
    CHECK(stepping.get().applied());
    CHECK(opt.read(zc::ParamId(0)) == std::vector{-2.0F});
  });
}

TEST_CASE("the diagnosis of many parameters is right, and no message of it grows with the ranks") {
  struct Counting : zc::ThreadComm {
    std::int64_t* most_received;

    Transfer start(const zc::Exchange& exchange) {
      std::int64_t bytes = 0;
      for (const zc::Message& message : exchange.receives) bytes += message.bytes;
      *most_received = std::max(*most_received, bytes);
      return ThreadComm::start(exchange);
    }
  };
  constexpr std::size_t params = 1000;
  for (const int ranks : {5, 8}) {
    zc::run_on_threads(ranks, [&](const zc::ThreadComm& comm) {
      std::int64_t most_received = 0;
      Flat model{std::vector<std::int64_t>(params, 1)};
      using P = zc::Policies<zc::Precision<float>, zc::Update<zc::Sgd>, zc::Comm<Counting>>;
      zc::ShardedOptimizer<Flat, P> opt(model, {.chunk_bytes = 8 << 10}, Counting{comm, &most_received});
      std::vector<std::vector<float>> gradients(params);
      for (std::size_t p = 0; p < params; ++p) gradients[p] = {static_cast<float>(p)};
      give(opt, gradients);
      most_received = 0;
      const zc::StepResult result = opt.step({.diagnostics = true});
      CHECK(most_received <= 32 * params);
      for (std::size_t p = 0; p < params; ++p)
        CHECK(result.grad_norm(zc::ParamId(p)) == doctest::Approx(gradients[p][0]));
    });
  }
}
