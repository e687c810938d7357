// Stochastic rounding changes no promise: the same bits everywhere, and checkpoints between any storages.
#include <zerocore/checkpoint.hpp>

#include "checkpoint/files.hpp"
#include "runtime/training.hpp"
#include "support/doctest.hpp"

namespace runtime_test {
namespace {

using C = zc::Config;

/// Large enough for threads to share it. Its gradients are the same on every rank, and their mean is exact.
struct Wide {
  bool reversed = false;

  void describe(zc::Manifest& manifest) const {
    const zc::UnitId unit = manifest.add_unit("unit");
    for (const bool first : {!reversed, reversed}) manifest.add(unit, {first ? "a" : "b", {first ? 70'001 : 45}});
  }
  static void initialize(zc::ParamId, std::int64_t, std::span<float> out) { std::ranges::fill(out, 0.5F); }
};

void take_steps(zc::OptimizerBase& opt, int steps) {
  for (int step = 0; step < steps; ++step) {
    zc::Pass pass = opt.begin_pass();
    zc::Gradients open = pass.open(zc::UnitId(0));
    for (const zc::ParamId param : opt.manifest().parameters(open.unit())) {
      std::int64_t element = opt.step_count(param) * 5;
      for (zc::bf16& value : open.view<zc::bf16>(param)) value = zc::bf16(static_cast<float>(element++ % 37 - 18) / 64);
    }
    open.commit();
    pass.finish();
    REQUIRE(opt.step().applied());
  }
}

std::vector<float> masters(zc::OptimizerBase& opt) {
  std::vector<float> all = opt.read(*opt.manifest().find("a"));
  for (const float value : opt.read(*opt.manifest().find("b"))) all.push_back(value);
  return all;
}

std::vector<float> after_four_steps(const C& config) {
  Wide model;
  zc::AnyOptimizer opt(model, config);
  take_steps(opt, 4);
  return masters(opt);
}

TEST_CASE("rounding depends on the seed, and not on threads, instructions, ranks, order or a resume") {
  for (C config : lossy) {
    CAPTURE(name_of(config));
    config.options.threads = 1;
    const std::vector<float> expected = after_four_steps(config);
    C other = config;
    other.options.threads = 3;
    for (const zc::InstructionSet set : zc::available_instruction_sets()) {
      other.options.instruction_set = set;
      CHECK((after_four_steps(other) == expected));
    }
    other.options.seed = 1;
    CHECK((after_four_steps(other) != expected));

    const checkpoint_test::Scratch scratch;
    config.stage = 3;
    zc::run_on_threads(4, [&](const zc::ThreadComm& comm) {
      Wide model;
      zc::AnyOptimizer opt(model, config, comm);
      take_steps(opt, 2);
      zc::save(opt, scratch.path());
    });
    config.stage = 0;  // so that each rank reads its own replica
    zc::run_on_threads(2, [&](const zc::ThreadComm& comm) {
      Wide model{.reversed = true};
      zc::AnyOptimizer opt(model, config, comm);
      zc::load(opt, scratch.path());
      take_steps(opt, 2);
      CHECK((masters(opt) == expected));
    });
  }
}

TEST_CASE("a checkpoint of any storage loads into any other, and trains on as before") {
  std::vector<C> all = lossy;
  all.emplace_back();
  for (const C& from : all) {
    const checkpoint_test::Scratch scratch;
    Net net;
    zc::AnyOptimizer first(net, with_two_groups(from));
    train(first);
    zc::save(first, scratch.path());
    const std::vector<float> saved = first.read(Net::weight);
    take_step(first);
    const std::vector<float> next = first.read(Net::weight);
    for (const C& to : all) {
      INFO(name_of(from), " into ", name_of(to));
      zc::AnyOptimizer second(net, with_two_groups(to));
      zc::load(second, scratch.path());
      const auto last_bit = [](const C& c) { return !c.master ? 0 : c.master == C::Master::none ? 0x1p-7 : 0x1p-15; };
      const auto all_near = [&](const std::vector<float>& expected, double share, double plus) {
        return std::ranges::equal(second.read(Net::weight), expected,
                                  [&](double a, double b) { return std::abs(a - b) <= share * std::abs(b) + plus; });
      };
      CHECK(all_near(saved, last_bit(to) / 2, 0));
      take_step(second);
      CHECK(all_near(next, 2 * last_bit(to) + last_bit(from), 0.15 * second.learning_rate()));
    }
  }
}

TEST_CASE("stochastic 16-bit sums keep what rounding to nearest loses") {
  for (const bool stochastic : {false, true}) {
    zc::run_on_threads(stochastic ? 2 : 1, [&](const zc::ThreadComm& comm) {
      Net net;
      zc::AnyOptimizer opt(
          net, with_two_groups({.sums = C::Sums::as_weights, .options = {.stochastic_sums = stochastic}}), comm);
      zc::Pass pass = opt.begin_pass();
      for (int commit = 0; commit < 512; ++commit) {
        zc::Gradients open = pass.open(Net::unit);
        open.add(Net::weight, std::vector(330, zc::bf16(1.0F)));
        open.commit();
      }
      pass.finish();
      CHECK(opt.step().grad_norm() / std::sqrt(330) == doctest::Approx(stochastic ? 512 : 256).epsilon(0.01));
    });
  }
}

}  // namespace
}  // namespace runtime_test
