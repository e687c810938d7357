#include <utility>

#include "engine/fixtures.hpp"

namespace harness {
namespace {

using Names = std::vector<std::string>;

/// What rank 0 exchanges with the others. Only its thread may ask.
class Traffic {
 public:
  Traffic(Setup& setup, zc::Activity activity) {
    setup.on_event = [this, activity](const zc::Event& event, bool beginning) {
      if (event.rank != 0 || event.activity != activity) return;
      in_flight += beginning ? 1 : -1;
      if (beginning) begun_.emplace_back(event.unit);
    };
  }

  /// The units of the transfers that have begun since the last call.
  Names begun() { return std::exchange(begun_, {}); }

  int in_flight = 0;

 private:
  Names begun_;
};

/// Gathers units on both ranks, and checks which gathers each call starts.
void check_gathers(Rig& rig, Traffic& traffic, const std::vector<std::pair<std::size_t, Names>>& calls) {
  for (const auto& [unit, started] : calls) {
    static_cast<void>(rig.gather(unit));
    if (rig.rank() == 0) CHECK(traffic.begun() == started);
  }
  rig.step();
}

TEST_CASE("stage 3 prefetches in the order of the last step, as deep as it is told to") {
  for (const int depth : {0, 1, 2}) {
    Setup setup = busy_setup(2, {.stage = 3});
    setup.options.prefetch_depth = depth;
    Traffic traffic(setup, zc::Activity::gather);
    run(compositions().front(), sized_model({300, 300, 300}, true), setup, [&](Rig& rig) {
      check_gathers(rig, traffic, {{2, {"unit2"}}, {0, {"unit0"}}, {1, {"unit1"}}});
      if (depth == 0) check_gathers(rig, traffic, {{2, {"unit2"}}, {0, {"unit0"}}, {1, {"unit1"}}});
      if (depth == 1) check_gathers(rig, traffic, {{2, {"unit2", "unit0"}}, {0, {"unit1"}}, {1, {}}});
      if (depth == 2) check_gathers(rig, traffic, {{2, {"unit2", "unit0", "unit1"}}, {0, {}}, {1, {}}});
    });
  }
}

TEST_CASE("weights that were prefetched are not shown once a write or a step has changed them") {
  for (const Composition& composition : compositions()) {
    run_twins(composition, sized_model({300, 300}, true), busy_setup(2, {.stage = 3}), [](Twin& twin) {
      twin.pass();
      twin.step();
      static_cast<void>(twin.rig.gather(0));
      twin.rig.write(1, Values(300, 5));
      twin.reference.write(1, Values(300, 5));
      CHECK(twin.rig.weights(1) == Values(300, 5));

      twin.pass();
      static_cast<void>(twin.rig.gather(0));
      twin.step();
    });
  }
}

TEST_CASE("stages 2 and 3 reduce at each commit, and lower ones at the step alone") {
  for (int stage = 0; stage <= 3; ++stage) {
    Setup setup = busy_setup(2, {.stage = stage});
    Traffic traffic(setup, zc::Activity::reduce);
    run(compositions().front(), sized_model({300}), setup, [&](Rig& rig) {
      for (int pass = 0; pass < 3; ++pass) rig.give(0, Values(300, 1));
      if (rig.rank() == 0) CHECK(traffic.begun().size() == (stage >= 2 ? 3 : 0));
      rig.step();
      if (rig.rank() == 0) CHECK(traffic.begun().empty() == (stage >= 2));
    });
  }
}

TEST_CASE("on a GPU replicas reduce in the pass that was the last one before, and at the step only if it is not") {
  for (const Composition& composition : compositions()) {
    Setup setup = busy_setup(4, {.stage = 3, .shards = 2});
    Traffic traffic(setup, zc::Activity::reduce);
    run_twins(composition, sized_model({3000, 300}, true), setup, [&](Twin& twin) {
      int before = 0;
      for (const int passes : {1, 1, 3, 3, 2, 2}) {
        for (int pass = 0; pass < passes; ++pass) twin.pass();
        if (twin.rig.rank() == 0) traffic.begun();
        CHECK(twin.step().applied());
        if (twin.rig.rank() == 0) CHECK(traffic.begun().empty() == (!composition.on_host && passes == before));
        before = passes;
      }
      for (const int passes : {2, 3, 1}) {  // Now only one replica at a time has gradients.
        for (int pass = 0; pass < passes; ++pass)
          twin.pass([&](int rank, std::size_t) { return rank / 2 == pass % 2; });
        CHECK(twin.step().applied());
      }
    });
  }
}

TEST_CASE("a commit leaves its reduction in flight only with overlap, and a meeting leaves none") {
  for (const bool overlap : {true, false}) {
    Setup setup = busy_setup(2, {.stage = 2});
    setup.options.overlap = overlap;
    Traffic traffic(setup, zc::Activity::reduce);
    run(compositions().front(), sized_model({300}), setup, [&](Rig& rig) {
      const Rig::Pass pass = rig.begin_pass();
      const Rig::Gradients gradients = pass.open(0);
      gradients.give(0, Values(300, 1));
      gradients.commit();
      if (rig.rank() == 0) CHECK(traffic.in_flight == (overlap ? 1 : 0));
      rig.barrier();
      if (rig.rank() == 0) CHECK(traffic.in_flight == 0);
    });
  }
}

}  // namespace
}  // namespace harness
