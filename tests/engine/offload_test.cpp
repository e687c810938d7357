// The disk, updates that are deferred or that a GPU makes for the host, and sleep.
#include <atomic>
#include <cmath>
#include <string>
#include <vector>

#include <zerocore/optimizer_base.hpp>

#include "engine/fixtures.hpp"
#include "support/doctest.hpp"

namespace harness {
namespace {

TEST_CASE("the disk, the GPU's share and a deferred update change no bit, of the norm either") {
  Description model = mixed_model();
  model.tensors.push_back({.name = "long", .shape = {41'001}, .unit = 1});
  for (const Composition& composition : compositions()) {
    for (const auto& [ranks, plan] : {std::pair(1, zc::ShardPlan{.stage = 2}), {2, {.stage = 1}}, {2, {.stage = 3}}}) {
      Setup setup = busy_setup(ranks, plan);
      const RoughRun expected = train_roughly(composition, model, setup);
      setup.offload = {.page_memory = 1 << 20, .gpu_share = 0.5};
      setup.options.defer_update = true;
      INFO(composition.name, " on ", setup);
      CHECK((train_roughly(composition, model, setup) == expected));
    }
  }
}

TEST_CASE("when one rank's disk fails, every rank hears why, and none has seen a wrong weight") {
  for (const Composition& composition : std::span(compositions()).first(2)) {
    for (int trial = 0; trial < 24; ++trial) {
      Setup setup = busy_setup(1 + trial % 3, {.stage = trial % 4});
      setup.options.defer_update = trial % 5 == 0;
      std::atomic<int> accesses = 0;
      setup.offload = {.page_memory = 1, .before_disk_access = [&](int rank) {
                         if (rank == setup.ranks - 1 && ++accesses == 1 + trial * 23) throw zc::DiskError("bad sector");
                       }};
      if (composition.plan(mixed_model(), setup).bytes(zc::Memory::disk) == 0) continue;
      INFO(composition.name, " on ", setup, ", trial ", trial);
      composition.launch(setup.ranks, [&](zc::ThreadComm comm) {
        const auto train = [&] {
          const auto rig = composition.make(composition, sized_model({2000, 3000}, true), setup, comm);
          Twin twin(*rig, composition, setup);
          for (int step = 0; step < 20; ++step) {
            twin.pass();
            twin.step();
            twin.check_state();
          }
        };
        check_throws<zc::DiskError>(train, {"bad sector", "checkpoint"});
      });
    }
  }
}

TEST_CASE("a deferred update is made unit by unit, in the order of use, with the settings of its own step") {
  for_each_stage({1, 2}, [](const Composition& composition, Setup& setup) {
    std::vector<std::string> updated;
    setup.options.defer_update = true;
    setup.options.prefetch_depth = 1;
    setup.on_event = [&](const zc::Event& event, bool beginning) {
      if (beginning && event.rank == 0 && event.activity == zc::Activity::update) updated.emplace_back(event.unit);
    };
    if (composition.name.find("AutoPlacement") != std::string::npos) return;  // its moves bring updates forward
    run_twins(composition, sized_model({300, 300, 300}, true), setup, [&](Twin& twin) {
      const auto check = [&](const std::vector<std::string>& expected) {
        if (twin.rig.rank() == 0) CHECK((updated == expected));
      };
      twin.pass();
      twin.step();
      twin.reference.group(0).lr = 0.5;
      twin.rig.set_group(0, twin.reference.group(0));
      check({});
      static_cast<void>(twin.rig.gather(2));
      check({"unit2"});
      twin.rig.barrier();
      check({"unit2", "unit0", "unit1"});
      twin.pass();
      twin.step();
    });
  });
}

TEST_CASE("a deferred update that leaves infinite weights is reported by the next step, unless they were mended") {
  for (const bool mending : {false, true}) {
    Setup setup{2, {.stage = 2}};
    setup.options.defer_update = true;
    setup.options.groups = {{.lr = 1e38, .weight_decay = 1e38}};
    run(compositions().front(), sized_model({100, 100}, true), setup, [&](Rig& rig) {
      rig.give(1, Values(100, 1));
      CHECK(rig.step().applied());
      if (mending) rig.write(1, Values(100, 1));
      rig.set_group(0, {});
      rig.give(0, Values(100, 1));
      if (!mending) check_throws<zc::TrainingStalled>([&] { rig.step(); }, {"an earlier step", "'p1'", "dropped"});
      if (mending) CHECK(rig.step().applied());
      CHECK(rig.step_count(0) == (mending ? 1 : 0));
    });
  }
}

TEST_CASE("an optimizer that sleeps holds no device memory but the weights it keeps, and wakes to the same state") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    for (const bool keeping : {false, true}) {
      run_twins(composition, mixed_model(), setup, [&](Twin& twin) {
        zc::OptimizerBase& optimizer = twin.rig.optimizer();
        twin.pass();
        check_throws([&] { optimizer.sleep(); }, {"sleep()", "gradients pending"});
        twin.step();
        const Values before = twin.rig.weights(0);
        optimizer.sleep({.keep_weights = keeping});
        CHECK(optimizer.asleep());
        for (const auto kind : {zc::MemoryKind::gradients, zc::MemoryKind::moments})
          CHECK(optimizer.memory().bytes(kind, zc::Memory::device) == 0);
        if (keeping) {
          CHECK(twin.rig.weights(0) == before);
        } else {
          CHECK(optimizer.memory().bytes(zc::Memory::device) == 0);
          check_throws([&] { static_cast<void>(twin.rig.gather(0)); }, {"asleep", "wake()"});
        }
        check_throws([&] { twin.rig.step(); }, {"asleep"});
        optimizer.barrier();
        optimizer.wake();
        CHECK_FALSE(optimizer.asleep());
        twin.pass();
        twin.step();
      });
    }
  });
}

}  // namespace
}  // namespace harness
