// Long runs under the storages that round, against AdamW in double.
#include <cmath>
#include <numeric>

#include "runtime/training.hpp"
#include "support/doctest.hpp"

namespace runtime_test {
namespace {

struct Trial {
  /// A block of 32 has one element of interest, its first. The blocks are as many trials.
  static constexpr std::size_t block = 32, trials = 32;
  static constexpr int steps = 10'000;

  double rate = 1e-3;
  float initial = 0;
  std::function<float(int step)> own;         ///< The first element's gradient.
  std::function<float(int step)> neighbours;  ///< The others'.

  static void describe(zc::Manifest& manifest) { manifest.add(manifest.add_unit("unit"), {"w", {block * trials}}); }
  void initialize(zc::ParamId, std::int64_t, std::span<float> out) const { std::ranges::fill(out, initial); }

  [[nodiscard]] double moved_in_double() const {
    double moved = 0, m = 0, v = 0;
    for (int step = 1; step <= steps; ++step) {
      const double g = float(zc::bf16(own(step)));
      m = 0.9 * m + 0.1 * g;
      v = 0.999 * v + 0.001 * g * g;
      moved += rate * m / (1 - std::pow(0.9, step)) / (std::sqrt(v / (1 - std::pow(0.999, step))) + 1e-8);
    }
    return moved;
  }

  /// For each trial, or with a `stride` of 1 for each element, as a multiple of that.
  std::vector<double> moved(zc::Config config, std::size_t stride = block) {
    config.options = {.groups = {{.lr = rate, .weight_decay = 0}}, .threads = 1};
    zc::AnyOptimizer opt(*this, config);
    std::vector<zc::bf16> gradient(block * trials);
    for (int step = 1; step <= steps; ++step) {
      std::ranges::fill(gradient, zc::bf16(neighbours(step)));
      for (std::size_t i = 0; i < trials; ++i) gradient[i * block] = zc::bf16(own(step));
      zc::Pass pass = opt.begin_pass();
      zc::Gradients open = pass.open(zc::UnitId(0));
      open.add(zc::ParamId(0), gradient);
      open.commit();
      pass.finish();
      opt.step();
    }
    const std::vector<float> masters = opt.read(zc::ParamId(0));
    const double expected = moved_in_double();
    std::vector<double> shares;
    for (std::size_t i = 0; i < masters.size(); i += stride) shares.push_back((initial - masters[i]) / expected);
    return shares;
  }

  /// The mean over the trials must be within `bias` of the reference, and each within `spread`.
  void check(double bias, double spread, const std::vector<zc::Config>& configs = lossy) {
    for (const zc::Config& config : configs) {
      CAPTURE(name_of(config));
      const std::vector<double> shares = moved(config);
      CHECK(std::abs(std::reduce(shares.begin(), shares.end()) / trials - 1) < bias);
      CHECK(std::ranges::min(shares) > 1 - spread);
      CHECK(std::ranges::max(shares) < 1 + spread);
    }
  }
};

auto constant(float value) {
  return [value](int) { return value; };
}

/// Around `mean`, the same for the same step.
auto noisy(float mean, float deviation) {
  return [=](int step) {
    float value = 0;
    zc::fill_normal(zc::ParamId(0), step, {&value, 1}, {.mean = mean, .stddev = deviation});
    return value;
  };
}

TEST_CASE("a moment decays after its only gradient, beside neighbours that always have one") {
  Trial trial{.own = [](int step) { return step == 1 ? 1.0F : 0.0F; }, .neighbours = constant(1)};
  CHECK(trial.moved_in_double() == doctest::Approx(0.0060).epsilon(0.01).scale(0));
  trial.check(0.03, 0.2);
}

TEST_CASE("rare gradients do not drift") {
  Trial{.own = [](int step) { return step % 500 == 1 ? 1.0F : 0.0F; }, .neighbours = noisy(0, 1)}.check(0.03, 0.2);
}

TEST_CASE("sparse gradients among zeros do not drift") {
  Trial{.own = [](int step) { return step % 7 == 0 ? -3.0F : 0.0F; }, .neighbours = constant(0)}.check(0.03, 0.2);
}

TEST_CASE("tiny gradients, near eps, do not drift") {
  Trial{.own = noisy(1e-8F, 1e-8F), .neighbours = noisy(0, 3e-8F)}.check(0.03, 0.2);
}

TEST_CASE("a gradient far below its neighbours' keeps its pace") {
  // Its square has a coarse code, and dividing by a noisy root enlarges the update on average.
  Trial{.own = noisy(1e-3F, 1e-3F), .neighbours = noisy(0, 1)}.check(0.12, 0.5);
  Trial{.own = noisy(1e-4F, 1e-4F), .neighbours = noisy(0, 1)}.check(0.12, 0.5,
                                                                     {{.moments = zc::Config::Moments::compact}});
}

TEST_CASE("a second moment follows a gradient that shrinks") {
  Trial{.own = [](int step) { return step <= 200 ? 1.0F : 0.1F; }, .neighbours = constant(1)}.check(0.03, 0.2);
}

TEST_CASE("updates far below a weight's last bit add up") {
  // Each weight should move by 0.1 from 1.5, a last bit at a time. Independent roundings make the number of such
  // moves binomial, with a variance of at most its mean. The moments' own noise adds under 2%.
  using Master = zc::Config::Master;
  Trial trial{.rate = 0.1 / Trial::steps, .initial = 1.5F, .own = constant(1), .neighbours = constant(1)};
  for (const auto& [master, last_bit] : {std::pair(Master::split24, 0x1p-15), {Master::none, 0x1p-7}}) {
    const std::vector<double> moved = trial.moved({.master = master, .moments = zc::Config::Moments::compact}, 1);
    const auto count = static_cast<double>(moved.size());
    const double mean = std::reduce(moved.begin(), moved.end()) / count;
    const double deviation =
        std::sqrt(std::inner_product(moved.begin(), moved.end(), moved.begin(), 0.0) / count - mean * mean);
    CHECK(std::abs(mean - 1) < 0.03);
    CHECK(deviation < 1.1 * std::sqrt(last_bit / 0.1) + 0.02);
  }
}

}  // namespace
}  // namespace runtime_test
