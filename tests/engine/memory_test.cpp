#include <atomic>

#include "engine/fixtures.hpp"

namespace harness {
namespace {

void check_plan(const Composition& composition, const Setup& setup) {
  const zc::MemoryUsage planned = composition.plan(mixed_model(), setup);
  run(composition, mixed_model(), setup, [&](Rig& rig) {
    using Kind = zc::MemoryKind;
    for (const Kind kind : {Kind::weights, Kind::gradients, Kind::masters, Kind::moments}) {
      if (composition.name.ends_with("AutoPlacement")) {  // whose homes follow from the free memory
        if (kind != Kind::weights) CHECK(rig.memory().bytes(kind) == planned.bytes(kind));
        continue;
      }
      for (const zc::Memory memory : {zc::Memory::host, zc::Memory::device}) {
        CHECK(rig.memory().bytes(kind, memory) == planned.bytes(kind, memory));
      }
    }
  });
}

TEST_CASE("every rank holds exactly the state that plan foretold") {
  for_each_stage({1, 3}, check_plan);
  for (const Composition& composition : compositions()) {
    check_plan(composition, busy_setup(4, {.stage = 3, .shards = 2, .parameters_per_cut = 1}));
  }
}

TEST_CASE("a model of like units needs no more buffers than plan foretold") {
  const Description model = sized_model(std::vector<std::int64_t>(6, 4096), true);
  for_each_stage({1, 2}, [&](const Composition& composition, Setup& setup) {
    if (!composition.on_host) return;   // an accelerator's buffers wait in its queues
    constexpr int statistics = 7 * 24;  // plan leaves out these few bytes for each parameter
    const std::int64_t planned = composition.plan(model, setup).total_bytes() + statistics;
    run_twins(composition, model, setup, [&](Twin& twin) {
      for (int step = 0; step < 3; ++step) {
        twin.pass();
        twin.step();
      }
      CHECK(twin.rig.memory().total_bytes() <= planned);
    });
  });
}

TEST_CASE("a steady step allocates no buffer, and memory() counts all that were") {
  for_each_stage({1, 2}, [](const Composition& composition, Setup& setup) {
    if (!composition.on_host) return;
    std::atomic<std::int64_t> allocated = 0;
    setup.may_allocate = [&](int rank, std::int64_t bytes) {
      if (rank == 0) allocated += bytes;
      return true;
    };
    run_twins(composition, mixed_model(), setup, [&](Twin& twin) {
      std::int64_t steady = 0;
      for (int step = 0; step < 6; ++step) {
        if (step == 2) steady = allocated;
        twin.pass();
        twin.pass({}, step == 3 ? poison(0, 0, infinity) : nullptr);
        twin.step();
      }
      if (twin.rig.rank() != 0) return;
      CHECK(allocated == steady);
      CHECK(twin.rig.memory().total_bytes() == steady);
    });
  });
}

TEST_CASE("weights stay at one address below stage 3") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    if (setup.plan.stage == 3) return;
    run_twins(composition, mixed_model(), setup, [](Twin& twin) {
      const void* const address = twin.rig.gather(1).address(4);
      for (const float value : {0.0F, infinity, 0.0F}) {
        twin.pass({}, poison(0, 0, value));
        twin.step();
        twin.rig.write(4, twin.rig.read(4));
        CHECK(twin.rig.gather(1).address(4) == address);
      }
    });
  });
}

}  // namespace
}  // namespace harness
