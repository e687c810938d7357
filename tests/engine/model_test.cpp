#include <atomic>
#include <stdexcept>

#include "engine/net.hpp"

namespace harness {

/// As a library that cannot be edited might have it.
struct ForeignLayer {
  std::vector<float> values{2, 3, 5};
};

}  // namespace harness

template <>
struct zerocore::ModelTraits<harness::ForeignLayer> {
  static void describe(harness::ForeignLayer& layer, Manifest& manifest) {
    manifest.add(manifest.add_unit("layer"), {.name = "values", .shape = {std::ssize(layer.values)}});
  }
  static void initialize(harness::ForeignLayer& layer, ParamId, std::int64_t offset, std::span<float> out) {
    std::copy_n(layer.values.begin() + offset, out.size(), out.begin());
  }
};

namespace harness {
namespace {

static_assert(zc::Model<Net> && zc::Model<ForeignLayer> && !zc::Model<Values>);

TEST_CASE("a type that cannot be edited becomes a model through its traits") {
  ForeignLayer layer;
  zc::ShardedOptimizer<ForeignLayer> opt(layer);
  CHECK(opt.read(zc::ParamId(0)) == layer.values);
}

struct CachingNet : Net {
  std::span<const float> cached_gain;
  std::string calls;

  void weights_arrived(const zc::Weights& weights) {
    calls += "+" + std::to_string(weights.unit().index());
    if (weights.unit() == block) cached_gain = weights.view<float>(gain);
  }
  void weights_left(zc::UnitId unit) { calls += "-" + std::to_string(unit.index()); }
};

TEST_CASE("a model hears of a unit's first handle and of its last, and not of prefetches") {
  for (int stage = 0; stage <= 3; ++stage) {
    zc::run_on_threads(2, [&](zc::ThreadComm comm) {
      CachingNet net;
      zc::ShardedOptimizer<CachingNet, ThreadedF16> opt(net, {}, comm, zc::ZeroStage(stage));
      for (int step = 0; step < 2; ++step) {
        zc::Weights first = opt.gather(net.block);
        zc::Weights other = opt.gather(net.embed);
        zc::Weights second = opt.gather(net.block);
        first.release();
        CHECK(net.cached_gain.data() == second.view<float>(net.gain).data());
        CHECK(net.cached_gain[1] == 1);
        second.release();
        other.release();
        opt.step();
      }
      CHECK(net.calls == "+1+0-1-0+1+0-1-0");
    });
  }
}

TEST_CASE("a handle that outlives its optimizer no longer calls the model") {
  CachingNet net;
  zc::Weights weights = zc::ShardedOptimizer<CachingNet>(net).gather(zc::UnitId(0));
  weights.release();
  CHECK(net.calls == "+0");
}

/// Each rank draws other values, as with unlike seeds.
struct UnseededNet : Net {
  std::function<float(zc::ParamId, std::size_t)> draw;

  void initialize(zc::ParamId param, std::int64_t offset, std::span<float> out) const {
    for (float& value : out) value = draw(param, static_cast<std::size_t>(offset++));
  }
};

TEST_CASE("each element is initialised on one rank, and all ranks get that value") {
  for (int stage = 0; stage <= 3; ++stage) {
    std::vector<std::atomic<int>> draws(512);
    std::vector<std::atomic<int>> drawn_by(512);
    zc::run_on_threads(3, [&](zc::ThreadComm comm) {
      UnseededNet net;
      net.draw = [&](zc::ParamId param, std::size_t element) {
        if (param == net.wte) {
          ++draws[element];
          drawn_by[element] = comm.rank();
        }
        return static_cast<float>(comm.rank());
      };
      zc::ShardedOptimizer<UnseededNet, ThreadedF16> opt(net, {}, comm, zc::ZeroStage(stage));
      const zc::Weights weights = opt.gather(net.embed);
      const std::span<const zc::f16> view = weights.view<zc::f16>(net.wte);
      CHECK(Values(view.begin(), view.end()) == Values(drawn_by.begin(), drawn_by.end()));
    });
    CHECK(std::count(draws.begin(), draws.end(), 1) == 512);
  }
}

TEST_CASE("an initialiser that throws on one rank fails construction on all, with its words") {
  zc::run_on_threads(2, [](zc::ThreadComm comm) {
    UnseededNet net;
    net.draw = [&](zc::ParamId, std::size_t) {
      return comm.rank() == 0 ? 0.0F : throw std::range_error("no such file");
    };
    const auto construct = [&] { zc::ShardedOptimizer<UnseededNet, ThreadedF16>(net, {}, comm, zc::ZeroStage(3)); };
    comm.rank() == 0 ? check_throws<zc::Error>(construct, {"rank 1", "no such file"})
                     : check_throws<std::range_error>(construct, {"no such file"});
  });
}

}  // namespace
}  // namespace harness
