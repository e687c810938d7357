// A run that loads a checkpoint goes on as the saved one would have, or is refused.
#include "checkpoint/trainer.hpp"
#include "engine/fixtures.hpp"
#include "support/runtime_rig.hpp"

namespace checkpoint_test {
namespace {

using Config = zc::Config;

void with_config(const Config& config, const Description& model, const harness::Setup& setup, const Program& program) {
  harness::run(harness::composition_of(config), model, setup, [&](harness::Rig& rig) { program({rig}); });
}

harness::Setup with_rate(double rate, int ranks = 1, int stage = 2) {
  harness::Setup setup{ranks, {.stage = stage}};
  setup.options.groups = {{.lr = rate}};
  return setup;
}

TEST_CASE("another rule with the same moments is refused by both names, until that is allowed") {
  const Scratch folder;
  const Description description{{{"w", {4, 4}}}};
  harness::DescribedModel model{description};
  zc::ShardedOptimizer<harness::DescribedModel, zc::Policies<zc::Update<zc::Lamb>>> lamb(model);
  zc::AnyOptimizer adamw(model);
  zc::save(lamb, folder.path());
  check_mentions(error_of([&] { zc::load(adamw, folder.path()); }), {"by Lamb", "under AdamW", "allow_other_rule"});
  check_mentions(error_of([&] { zc::load(adamw, folder.path(), {.keep_group_settings = true}); }), {"by Lamb"});
  zc::load(adamw, folder.path(), {.allow_other_rule = true});
  CHECK(adamw.group(0).eps == 1e-8);
}

TEST_CASE("a program that sets no seed resumes with the saved one, to the same bits") {
  const Scratch folder;
  const Description model{{{"w", {500}}}};
  std::vector<Values> ends;
  for (const bool resumes : {false, true}) {
    harness::Setup setup = with_rate(0.001);
    if (!resumes) setup.options.seed = 7;
    with_config({.master = Config::Master::none}, model, setup, [&](const Trainer& t) {
      resumes ? void(zc::load(t.optimizer, folder.path())) : t.save(folder.path());
      for (int step = 0; step < 3; ++step) t.step_with(1);
      ends.push_back(t.read("w"));
    });
  }
  CHECK(ends[0] == ends[1]);
}

TEST_CASE("an adapter that joins a run which has ended keeps the program's rate") {
  const Scratch folder;
  const Config sgd{.precision = Config::Precision::f16, .sums = Config::Sums::as_weights, .rule = Config::Rule::sgd};
  Description model{{{"base", {3}}}};
  with_config(sgd, model, with_rate(0), [&](const Trainer& t) { t.save(folder.path()); });
  model.tensors.push_back({.name = "adapter", .shape = {3}, .initial = 1.0F});
  for (const bool base_trains : {false, true}) {
    model.tensors[0].trainable = base_trains;
    with_config(sgd, model, with_rate(0.25, 2), [&](const Trainer& t) {
      zc::load(t.optimizer, folder.path(), {.allow_missing = true});
      t.step_with(1);
      CHECK(t.read("adapter") == Values(3, 0.75));
    });
  }
}

/// Under a constant gradient, Adam moves a weight by its rate in every step.
void check_moves_by_the_rate(const Trainer& t, int steps) {
  for (int step = 0; step < steps; ++step) {
    Values expected = t.read("embed");
    for (float& weight : expected) weight -= 0.001F;
    t.rig.give(0, Values(t.rig.model().tensors[0].part_size(), 1));
    t.rig.step();
    REQUIRE(largest_gap(t.read("embed"), expected) < 1e-5);
  }
}

TEST_CASE("rows that were added to an embedding move by the rate, also after further saves and growth") {
  const Scratch root;
  const auto embedding = [](std::int64_t rows, int parts = 1, int axis = 0) {
    return Description{{{.name = "embed", .shape = {rows, 50}, .parts = parts, .axis = axis}}};
  };
  with_config({}, embedding(4), with_rate(0.001), [&](const Trainer& t) {
    for (int step = 0; step < 5000; ++step) t.step_with(1);
    t.save(root / "4");
  });
  with_config({}, embedding(6), with_rate(0.001, 2), [&](const Trainer& t) {
    zc::load(t.optimizer, root / "4", {.allow_grown = true});
    check_moves_by_the_rate(t, 12);
    t.save(root / "6");
  });
  for (int stage = 0; stage <= 3; ++stage) {
    for (const Description& model : {embedding(6), embedding(7), embedding(20), embedding(8, 2), embedding(8, 2, 1)}) {
      harness::Setup setup = with_rate(0.001, 2, stage);
      setup.options.defer_update = stage == 1;
      with_config({}, model, setup, [&](const Trainer& t) {
        zc::load(t.optimizer, root / "6", {.allow_grown = true});
        check_moves_by_the_rate(t, 3);
      });
    }
  }
}

/// The files in version_3 never change. From weights of 1, under AdamW at a rate of 0.001 with no decay and a gradient
/// of 1, four rows took 1,000 steps, and then all six took 10. The seed was 7, and the average's decay 0.5.
TEST_CASE("a checkpoint of version 3 loads") {
  harness::Setup setup = with_rate(1, 3);
  setup.options.average_decay = 0.5;
  with_config({}, {{{"embed", {6, 10}}}}, setup, [&](const Trainer& t) {
    CHECK(zc::load(t.optimizer, fs::path(CHECKPOINT_TEST_FOLDER) / "version_3").saved_ranks() == 2);
    CHECK(zc::detail::core_of(t.optimizer).progress().seed == 7);
    Values weights(40, -0.01F);
    weights.resize(60, 0.99F);
    CHECK(largest_gap(t.read("embed"), weights) < 1e-4);
    t.optimizer.use_average(true);
    for (float& weight : weights) weight += 0.001F;  // With this decay the average is one step behind.
    CHECK(largest_gap(t.read("embed"), weights) < 1e-4);
    t.optimizer.use_average(false);
    check_moves_by_the_rate(t, 3);
  });
}

TEST_CASE("an average that a step has made infinite is not saved, and starts again from the mended weights") {
  const Scratch folder;
  harness::Setup setup = with_rate(1e30, 2);
  setup.options.average_decay = 0.5;
  with_config({.precision = Config::Precision::f32, .rule = Config::Rule::sgd}, {{{"w", {300}}}}, setup,
              [&](const Trainer& t) {
                CHECK_THROWS_AS(t.step_with(1e20F), zc::TrainingStalled);
                check_mentions(error_of([&] { t.save(folder.path()); }), {"'w'", "allow_non_finite"});
                t.rig.write(0, Values(300, 2));
                t.save(folder.path());
                zc::load(t.optimizer, folder.path());
                t.optimizer.use_average(true);
                CHECK(t.read("w") == Values(300, 2));
              });
}

}  // namespace
}  // namespace checkpoint_test
