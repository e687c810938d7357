#include <limits>
#include <random>
#include <string_view>

#include "policies/flat_model.hpp"

namespace {

/// The scale after each step, where 'x' is an overflow.
std::vector<float> scales_after(zc::DynamicScale scaler, std::string_view steps) {
  std::vector<float> scales;
  for (const char step : steps) {
    scaler.update(zc::ScaleFeedback(step == 'x'));
    scales.push_back(scaler.scale());
  }
  return scales;
}

}  // namespace

TEST_CASE("DynamicScale follows the rule that torch.amp.GradScaler documents") {
  zc::DynamicScale scaler({.growth = 1.5, .backoff = 0.3, .interval = 3, .min = 1e-30, .max = 1e30});
  float scale = 65536;
  int unskipped = 0;
  std::minstd_rand random(3);
  for (int step = 0; step < 500; ++step) {
    const bool overflowed = random() % 10 == 0;
    if (overflowed || ++unskipped == 3) {
      scale = static_cast<float>(scale * (overflowed ? 0.3 : 1.5));
      unskipped = 0;
    }
    scaler.update(zc::ScaleFeedback(overflowed));
    REQUIRE(scaler.scale() == scale);
  }
}

TEST_CASE("hysteresis counts overflows since the last growth") {
  const zc::DynamicScale scaler({.initial = 8, .interval = 2, .hysteresis = 2});
  CHECK(scales_after(scaler, "xxxxx") == std::vector<float>{8, 4, 2, 1, 1});
  CHECK(scales_after(scaler, "x.x.x") == std::vector<float>{8, 8, 4, 4, 2});
  CHECK(scales_after(scaler, "x..xx") == std::vector<float>{8, 8, 16, 16, 8});
}

TEST_CASE("the scale stops at its maximum") {
  CHECK(scales_after(zc::DynamicScale({.initial = 4, .interval = 1, .max = 12}), "...") ==
        std::vector<float>{8, 12, 12});
}

TEST_CASE("a bad scaler setting is refused by name") {
  const auto refused = [](zc::DynamicScale::Options options, const char* name) {
    CHECK_THROWS_WITH_AS(zc::DynamicScale{options}, doctest::Contains(name), zc::UsageError);
  };
  refused({.initial = std::numeric_limits<double>::quiet_NaN()}, "initial");
  refused({.initial = 0.5}, "initial");
  refused({.growth = 0.5}, "growth");
  refused({.backoff = 1}, "backoff");
  refused({.interval = 0}, "interval");
  refused({.hysteresis = 0}, "hysteresis");
  refused({.min = 0}, "min");
  refused({.max = 1e300}, "max");
  CHECK_THROWS_WITH_AS(zc::StaticScale{-1}, doctest::Contains("loss scale"), zc::UsageError);
}

TEST_CASE("StaticScale is divided out, and does not change on an overflow") {
  zc::run_on_threads(1, [](zc::ThreadComm comm) {
    Flat model{{2}};
    FlatOptimizer<zc::Scaler<zc::StaticScale>> opt(model, {.groups = {{.lr = 1}}}, zc::StaticScale(8), comm);
    give(opt, {{std::numeric_limits<float>::infinity(), 0}});
    CHECK(opt.step().outcome() == zc::StepOutcome::overflowed);
    give(opt, {{24, 32}});
    CHECK(opt.step().grad_norm() == 5);
    CHECK(opt.read(zc::ParamId(0)) == std::vector<float>{-3, -4});
  });
}
