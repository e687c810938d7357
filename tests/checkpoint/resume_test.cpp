#include <random>

#include "checkpoint/trainer.hpp"
#include "support/runtime_rig.hpp"

// What depends on where and how state is kept. Every program that defines compositions can run these.

namespace checkpoint_test {
namespace {

TEST_SUITE_BEGIN("every composition");

/// The program's, and one whose storages are both unusual.
const std::vector<Composition>& every_composition() {
  static const std::vector<Composition> all = [] {
    std::vector<Composition> list = compositions();
    list.push_back(harness::composition_of(
        {.master = zc::Config::Master::cast_on_gather, .moments = zc::Config::Moments::compact}));
    return list;
  }();
  return all;
}

Cluster draw_cluster(const Composition& composition, std::mt19937& random) {
  const auto below = [&](int limit) { return static_cast<int>(random() % static_cast<unsigned>(limit)); };
  Cluster cluster{1 + below(4), {.stage = below(4)}, &composition, std::int64_t{256} << 4 * below(4)};
  if (cluster.ranks == 4) cluster.plan.shards = 2 * below(2);
  if (cluster.plan.stage == 3) cluster.plan.parameters_per_cut = below(2);
  return cluster;
}

TEST_CASE("resuming after any step is bit-identical to never stopping") {
  int stage = 0;
  for (const Composition& composition : every_composition()) {
    const Cluster cluster{2, {.stage = 3 - stage++ % 4}, &composition};
    const Scratch scratch;
    const auto folder = [&](int step) { return scratch / "made/on/demand" / std::to_string(step); };
    const Snapshot unbroken = state_after(cluster, varied_model(), [](const Trainer& t) { t.train(1, 12); });
    const Snapshot saving = state_after(cluster, varied_model(), [&](const Trainer& t) {
      for (int step = 0; step < 12; ++step) {
        step % 2 == 0 ? t.save(folder(step)) : t.save_in_background(folder(step)).wait();
        t.train(step + 1, step + 1);
      }
    });
    CHECK(differences(saving, unbroken) == "");
    // The first composition resumes after each step, and the others share them out.
    for (int step = stage == 1 ? 0 : stage % 6; step < 12; step += stage == 1 ? 1 : 6) {
      const Snapshot resumed = state_after(cluster, blank(), [&](const Trainer& t) {
        CHECK(zc::load(t.optimizer, folder(step)).unrestored_policies().empty());
        t.train(step + 1, 12);
      });
      CHECK_MESSAGE(differences(resumed, unbroken) == "", composition.name, ", after step ", step);
    }
  }
}

TEST_CASE("a quantised run resumes to the same bits, and its checkpoint opens on other ranks and unquantised") {
  int turn = 0;
  for (const Composition& composition : every_composition()) {
    const Cluster cluster{.ranks = 2, .plan{.stage = (2 + turn++) % 4}, .composition = &composition, .bits = 4};
    const Scratch scratch;
    Values master, weights;
    const Snapshot unbroken = state_after(cluster, varied_model(), [](const Trainer& t) { t.train(1, 8); });
    run(cluster, varied_model(), [&](const Trainer& t) {
      t.train(1, 4);
      t.save(scratch.path());
      const auto own = std::pair(t.read("embed"), t.rig.weights(0));
      if (t.rank() == 0) std::tie(master, weights) = own;
    });
    const Snapshot resumed = state_after(cluster, blank(), [&](const Trainer& t) {
      zc::load(t.optimizer, scratch.path());
      t.train(5, 8);
    });
    CHECK_MESSAGE(differences(resumed, unbroken) == "", composition.name);
    if (cluster.plan.stage != 2) continue;
    for (const int bits : {0, 8}) {
      run({.ranks = 3, .plan{.stage = 1}, .composition = &composition, .bits = bits}, blank(), [&](const Trainer& t) {
        zc::load(t.optimizer, scratch.path());
        CHECK(t.read("embed") == master);
        CHECK((t.rig.weights(0) == weights) == (bits > 0));
      });
    }
  }
}

TEST_CASE("replicas resume to the same bits where a step has more passes than the one before") {
  const Cluster cluster{4, {.stage = 2, .shards = 2}};
  const auto step = [](const Trainer& t, std::size_t passes) {
    for (std::size_t pass = 0; pass < passes; ++pass) {
      const std::size_t seed = 4 * pass + static_cast<std::size_t>(t.rig.rank());
      t.backward([&](const std::string&, std::size_t i, float) -> std::optional<float> {
        return std::ldexp(1.0F + static_cast<float>(i % 61) / 64, -static_cast<int>(harness::scramble(seed, i) % 24));
      });
    }
    t.rig.step();
  };
  const Scratch scratch;
  const Snapshot unbroken = state_after(cluster, varied_model(), [&](const Trainer& t) {
    step(t, 1);
    t.save(scratch.path());
    step(t, 3);
  });
  const Snapshot resumed = state_after(cluster, blank(), [&](const Trainer& t) {
    zc::load(t.optimizer, scratch.path());
    step(t, 3);
  });
  CHECK(differences(resumed, unbroken) == "");
}

TEST_CASE("a run that moves to another cluster at every step ends as one that never moved") {
  std::mt19937 random(5);
  for (const Composition& composition : every_composition()) {
    Description model = varied_model();
    const bool first = &composition == &every_composition().front();
    model.tensors.push_back({.name = "several blocks and windows", .shape = {first ? 70'001 : 1001}});
    const Scratch scratch;
    const Snapshot unmoved =
        state_after({.composition = &composition}, model, [](const Trainer& t) { t.train(1, 10); });
    Snapshot moved;
    for (int step = 1; step <= 10; ++step) {
      moved = state_after(draw_cluster(composition, random), model, [&](const Trainer& t) {
        if (step > 1) zc::load(t.optimizer, scratch.path());
        t.train(step, step);
        t.save(scratch.path());
      });
      model = blank(model);
      std::shuffle(model.tensors.begin(), model.tensors.end(), random);
    }
    CHECK_MESSAGE(differences(moved, unmoved) == "", composition.name);
  }
}

TEST_CASE("another precision, storage or placement takes the same next step from the same masters") {
  std::mt19937 random(6);
  for (const Composition& from : every_composition()) {
    const Scratch scratch;
    Values saved;
    Values next;
    run({.composition = &from}, varied_model(), [&](const Trainer& t) {
      t.train(1, 4);
      t.save(scratch.path());
      saved = t.read("embed");
      t.step_with(0.25);
      next = t.read("embed");
    });
    for (const Composition& to : every_composition()) {
      if (to.rule != from.rule || to.master_digits != from.master_digits) continue;
      run(draw_cluster(to, random), blank(), [&](const Trainer& t) {
        zc::load(t.optimizer, scratch.path());
        CHECK(t.read("embed") == saved);
        CHECK(largest_gap(t.rig.weights(t.id("embed")), saved) <= 1.0 / 256);
        t.step_with(0.25);
        CHECK_MESSAGE(largest_gap(t.read("embed"), next) <= (to.compact_moments && !from.compact_moments ? 0.002 : 0),
                      "from ", from.name);
      });
    }
  }
}

TEST_CASE("empty, tiny and scalar parameters on more ranks than elements are saved and loaded") {
  const Description model{{{"a", {0}}, {"b", {1}}, {"c", {0}}, {"d", {2}}, {"e", {0}}, {"f", {}}}};
  int stage = 0;
  for (const Composition& composition : every_composition()) {
    const Snapshot unbroken =
        state_after({.composition = &composition}, model, [](const Trainer& t) { t.train(1, 4); });
    const Scratch scratch;
    const Cluster cluster{4, {.stage = 3 - stage++ % 4}, &composition};
    run(cluster, model, [&](const Trainer& t) {
      t.train(1, 2);
      t.save(scratch.path());
    });
    const Snapshot resumed = state_after(cluster, blank(model), [&](const Trainer& t) {
      zc::load(t.optimizer, scratch.path());
      t.train(3, 4);
    });
    CHECK(differences(resumed, unbroken) == "");
  }
}

TEST_CASE("loads in mid-run drop prefetched weights and the scale in force, and hold no memory") {
  for (const Composition& composition : every_composition()) {
    const Scratch scratch;
    run({2, {.stage = 3}, &composition}, varied_model(), [&](const Trainer& t) {
      t.train(1, 2);
      t.save(scratch.path());
      const Snapshot saved = t.snapshot();
      t.train(3, 6);
      const std::int64_t held = t.rig.memory().bytes(zc::Memory::host) + t.rig.memory().bytes(zc::Memory::device);
      for (int cycle = 0; cycle < 20; ++cycle) {
        static_cast<void>(t.rig.weights(t.id("embed")));
        zc::load(t.optimizer, scratch.path());
        t.save(scratch.path());
      }
      CHECK(t.rig.memory().bytes(zc::Memory::host) + t.rig.memory().bytes(zc::Memory::device) <= held);
      CHECK(differences(t.snapshot(), saved) == "");
    });
  }
}

TEST_CASE("an import sets the masters, so the next step starts from it") {
  const Scratch scratch;
  write_file(scratch / "five", vectors({{"w", Values(300, 5)}}));
  for (const Composition& composition : every_composition()) {
    for (int stage = 0; stage < 4; ++stage) {
      run({2, {.stage = stage}, &composition}, {{{.name = "w", .shape = {300}, .group = 1}}}, [&](const Trainer& t) {
        zc::import_weights(t.optimizer, scratch / "five");
        CHECK(t.rig.weights(0) == Values(300, 5));
        t.rate(1) = 0.25;
        t.step_with(1);  // every rule's first step is the rate
        CHECK(largest_gap(t.read("w"), Values(300, 4.75)) < 1e-6);
        CHECK(largest_gap(t.rig.weights(0), Values(300, 4.75)) < 1e-6);
      });
    }
  }
}

TEST_CASE("an export has the same bytes from any cluster") {
  std::mt19937 random(7);
  const Scratch scratch;
  Description model = varied_model();
  model.tensors[3].initial = 0.5F;  // an untrainable parameter has no master, so it must be exact in any precision
  run({}, model, [&](const Trainer& t) { zc::export_weights(t.optimizer, scratch / "one"); });
  for (const Composition& composition : every_composition()) {
    if (composition.master_digits < 24) continue;  // it has rounded its first values
    run(draw_cluster(composition, random), model,
        [&](const Trainer& t) { zc::export_weights(t.optimizer, scratch / "many"); });
    CHECK_MESSAGE((read_file(scratch / "many") == read_file(scratch / "one")), composition.name);
  }
}

TEST_SUITE_END();

}  // namespace
}  // namespace checkpoint_test
