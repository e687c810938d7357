#include <cmath>

#include "engine/fixtures.hpp"

namespace harness {
namespace {

/// Clips some steps and not others, and grows the scale on the way.
void train_mixed_model(const Composition& composition, Setup setup) {
  setup.options.max_grad_norm = 1.3 * std::sqrt(setup.ranks);
  setup.scaling = {.initial = 4, .interval = 2, .max = 64};
  run_twins(composition, mixed_model(), setup, [](Twin& twin) {
    for (int step = 0; step < 4; ++step) {
      for (int pass = 0; pass <= step % 2; ++pass) twin.pass();
      CHECK(twin.step().applied());
    }
  });
}

TEST_CASE("every stage on 1 to 4 ranks trains as the reference does") {
  for_each_stage({1, 2, 3, 4}, train_mixed_model);
}

TEST_CASE("shards with replicas train as the reference does") {
  for (const Composition& composition : compositions()) {
    for (int stage = 1; stage <= 3; ++stage) {
      for (const auto& [ranks, shards] : {std::pair(4, 2), std::pair(3, 1)}) {
        train_mixed_model(composition, busy_setup(ranks, {.stage = stage, .shards = shards}));
      }
    }
  }
}

TEST_CASE("ranks on several nodes train as the reference does, whichever of them give gradients") {
  struct Cluster {
    int ranks, ranks_per_node;
    zc::ShardPlan plan;
  };
  for (const Composition& composition : compositions()) {
    for (const Cluster& cluster :
         {Cluster{4, 2, {.stage = 0}}, Cluster{6, 3, {.stage = 1}}, Cluster{6, 2, {.stage = 2}},
          Cluster{4, 2, {.stage = 3, .parameters_per_cut = 1}}, Cluster{5, 2, {.stage = 3}},
          Cluster{4, 2, {.stage = 3, .shards = 2}}, Cluster{8, 4, {.stage = 2, .shards = 2}}}) {
      Setup setup = busy_setup(cluster.ranks, cluster.plan);
      setup.options.ranks_per_node = cluster.ranks_per_node;
      run_twins(composition, mixed_model(), setup, [&](Twin& twin) {
        twin.pass();
        twin.pass([&](int rank, std::size_t param) { return rank == (param < 3 ? 0 : cluster.ranks - 1); });
        CHECK(twin.step().applied());
        twin.pass([](int rank, std::size_t) { return rank % 2 == 1; });
        CHECK(twin.step().applied());
      });
    }
  }
}

TEST_CASE("tensors that are cut one by one train as the reference does") {
  for (const Composition& composition : compositions()) {
    train_mixed_model(composition, busy_setup(1, {.stage = 3, .parameters_per_cut = 1}));
    train_mixed_model(composition, busy_setup(3, {.stage = 3, .parameters_per_cut = 1}));
    train_mixed_model(composition, busy_setup(4, {.stage = 3, .shards = 2, .parameters_per_cut = 2}));
  }
}

TEST_CASE("each unit may have a stage of its own") {
  for (const Composition& composition : compositions()) {
    Setup setup = busy_setup(4, {.stage = 1});
    setup.unit_plans = {{.stage = 3, .shards = 2}, {.stage = 2}};
    train_mixed_model(composition, setup);
  }
}

TEST_CASE("18 ranks, too many to all hear from each other directly, train as the reference does") {
  for (const zc::ShardPlan plan : {zc::ShardPlan{.stage = 3}, zc::ShardPlan{.stage = 2, .shards = 6}}) {
    run_twins(compositions().front(), sized_model({2500, 3}, true), busy_setup(18, plan), [](Twin& twin) {
      for (int step = 0; step < 2; ++step) {
        twin.pass([](int rank, std::size_t param) { return param == 0 ? rank % 5 == 2 : rank == 17; });
        CHECK(twin.step().applied());
      }
    });
  }
}

TEST_CASE("a unit of 140 chunks is reduced right when ranks give gradients to different ones") {
  for (int stage = 2; stage <= 3; ++stage) {
    Setup setup = busy_setup(3, {.stage = stage});
    setup.options.chunk_bytes = 1;
    run_twins(compositions().front(), sized_model(std::vector<std::int64_t>(140, 130)), setup, [](Twin& twin) {
      twin.pass([](int rank, std::size_t param) { return rank == 0 ? param >= 64 : rank == 1 && param % 3 == 0; });
      CHECK(twin.step().without_gradient().size() == 42);
    });
  }
}

TEST_CASE("empty, tiny and scalar parameters train on more ranks than they have elements") {
  Description model = sized_model({0, 1, 0, 2, 0});
  model.tensors.push_back({.name = "scalar", .shape = {}});
  model.tensors.push_back({.name = "alone and empty", .shape = {0}, .unit = 1});
  for_each_stage({4}, [&](const Composition& composition, Setup& setup) {
    run_twins(composition, model, setup, [](Twin& twin) {
      twin.pass();
      CHECK(twin.step().without_gradient().empty());
    });
  });
}

TEST_CASE("a model with no parameters takes steps") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    run(composition, {}, setup, [](Rig& rig) { CHECK(rig.step().applied()); });
  });
}

TEST_CASE("views are 256-byte aligned whatever the sizes before them") {
  for_each_stage({3}, [](const Composition& composition, Setup& setup) {
    run(composition, sized_model({3, 64, 5, 64}), setup, [](Rig& rig) {
      const Rig::Weights weights = rig.gather(0);
      const Rig::Pass pass = rig.begin_pass();
      const Rig::Gradients gradients = pass.open(0);
      for (std::size_t p = 0; p < 4; ++p) {
        CHECK(reinterpret_cast<std::uintptr_t>(weights.address(p)) % 256 == 0);
        CHECK(reinterpret_cast<std::uintptr_t>(gradients.address(p)) % 256 == 0);
      }
    });
  });
}

TEST_CASE("tied weights are updated once and counted once in the norm") {
  const Description model{{{.name = "encoder.embed", .shape = {1}, .aliases = {"encoder.head"}},
                           {.name = "decoder.embed", .shape = {1}, .unit = 1, .aliases = {"decoder.head"}}}};
  for_each_stage({2}, [&](const Composition& composition, Setup& setup) {
    run_twins(composition, model, setup, [](Twin& twin) {
      twin.pass({}, [](int, std::size_t param, Values& gradient) { gradient = {param == 0 ? 3.0F : 4.0F}; });
      CHECK(twin.step().grad_norm() == 5);
    });
  });
}

TEST_CASE("a step starts from the weight that was written, not from the one before") {
  const Description model{{{.name = "w", .shape = {300}, .initial = 1}}};
  for_each_stage({1, 2}, [&](const Composition& composition, Setup& setup) {
    setup.options.groups = {{.lr = 0.25, .eps = 0}};  // in every rule, the first step then moves by the rate
    run(composition, model, setup, [&](Rig& rig) {
      CHECK(rig.weights(0) == Values(300, 1));
      rig.write(0, Values(300, 5));
      CHECK(rig.weights(0) == Values(300, 5));
      rig.give(0, Values(300, 1));
      rig.step();
      CHECK(master_difference(rig.read(0), Values(300, 4.75), composition.rule == Rule::sgd ? 0 : 1e-6) == "");
    });
  });
}

TEST_CASE("a master halfway between two weights is kept, and rounded, as its storage promises") {
  const Values masters{1 + 0x1p-8F, -1 - 0x1p-8F, 1 + 0x3p-8F, 1 + 0x1p-11F, 1 + 0x3p-11F, 0.1F};
  for_each_stage({2}, [&](const Composition& composition, Setup& setup) {
    run_twins(composition, sized_model({6}), setup, [&](Twin& twin) {
      twin.rig.write(0, masters);
      twin.reference.write(0, masters);
      CHECK(twin.rig.read(0) == (composition.master_digits == 24 ? masters : twin.reference.master(0)));
      CHECK(weight_difference(twin.rig.weights(0), twin.reference, 0, 0) == "");
    });
  });
}

}  // namespace
}  // namespace harness
