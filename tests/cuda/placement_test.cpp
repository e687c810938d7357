// What a step costs under each placement, as the stand-in counts it.
#include <string>

#include "cuda/workloads.hpp"

namespace gpus {
namespace {

using harness::Rig;
using harness::Setup;

TEST_CASE("a steady step allocates nothing, and under CudaPlacement copies nothing and makes the host wait once") {
  for (const Placement placement : {Placement::cuda, Placement::cpu, Placement::automatic}) {
    for (int stage = 0; stage <= 3; ++stage) {
      for (const int ranks : {1, 3}) {
        const stand_in::Machine machine({.schedule = stand_in::Schedule::stubborn});
        harness::run(composition({placement}), tower(5, 1000), {ranks, {.stage = stage}}, [&](Rig& rig) {
          for (int step = 0; step < 2; ++step) quiet_step(machine, rig);
          for (int step = 0; step < 2; ++step) {
            const Cost cost = quiet_step(machine, rig);
            CHECK(cost.allocations == 0);
            CHECK(cost.pageable_copies == 0);
            if (placement == Placement::cpu) continue;
            CHECK(cost.copied_bytes == 0);
            CHECK(cost.host_waits <= 2);  // for the norm, and for whether the new weights are finite
          }
        });
      }
    }
  }
}

TEST_CASE("under CpuPlacement a sum goes down at its commit, and a chunk's weights go up before the next is updated") {
  const stand_in::Machine machine({.schedule = stand_in::Schedule::stubborn});
  std::string story;
  Setup setup;
  setup.on_event = [&](const zc::Event& event, bool beginning) {
    if (beginning)
      story += zc::detail::text(to_string(event.activity), event.unit.empty() ? "" : event.unit.substr(4), " ");
  };
  harness::run(composition({Placement::cpu}), tower(3, 1024), setup, [&](Rig& rig) {
    story.clear();
    const std::size_t waits = machine.counters().host_waits;
    quiet_pass(rig);
    CHECK(machine.counters().host_waits == waits);
    rig.step();
    CHECK(story == "move2 move1 move0 step update0 move0 update1 move1 update2 move2 ");
    CHECK(quiet_step(machine, rig).copied_bytes == 3 * 1024 * (2 + 2));
  });
}

TEST_CASE("pinned memory is taken as it is needed, and memory() says what is held") {
  const stand_in::Machine machine;
  const auto held = [&](std::int64_t elements) {
    std::pair<std::int64_t, std::int64_t> reported_and_real;
    harness::run(composition({Placement::cpu}), tower(32, elements / 32), {1, {.stage = 3}}, [&](Rig& rig) {
      reported_and_real = {rig.memory().bytes(zc::Memory::host), machine.counters().pinned_bytes};
    });
    return reported_and_real;
  };
  constexpr std::int64_t wanted = 65 << 20;
  const auto [reported_when_empty, real_when_empty] = held(0);
  const auto [reported, real] = held(wanted / state_bytes_per_element);
  CHECK(real - real_when_empty == reported - reported_when_empty);
  CHECK(reported >= wanted);
  CHECK(real < wanted * 11 / 10);
}

TEST_CASE("NCCL makes all its connections during construction, before a placement measures what is free") {
  for (const zc::ShardPlan plan : {zc::ShardPlan{.stage = 0}, {.stage = 2}, {.stage = 3}, {.stage = 3, .shards = 2}}) {
    for (const bool reduce_scatter : {false, true}) {
      const stand_in::Machine machine({.connection_bytes = 1 << 20});
      harness::run(composition({Placement::automatic, Arithmetic::bf16_adamw, reduce_scatter}), tower(2, 20'000),
                   {4, plan}, [&](Rig& rig) {
                     const std::size_t connections = machine.counters(rig.rank()).connections;
                     CHECK(connections > 0);
                     quiet_step(machine, rig);
                     quiet_step(machine, rig, {static_cast<std::size_t>(rig.rank() % 2)});
                     static_cast<void>(rig.read(0));
                     CHECK(machine.counters(rig.rank()).connections == connections);
                   });
    }
  }
}

TEST_CASE("groups of ranks have NCCL collectives of their own") {
  harness::Description experts = tower(3, 1000);
  experts.owners = {{0, 2}, {1, 3}};
  for (const auto& [model, plan, expected] :
       {std::tuple(experts, zc::ShardPlan{.stage = 2}, 4U), {tower(1, 1024), {.stage = 2, .shards = 2}, 4U}}) {
    const stand_in::Machine machine;
    harness::run_twins(composition({.reduce_scatter = true}), model, {4, plan},
                       [&, collectives = expected](harness::Twin& twin) {
                         const stand_in::Counters before = machine.counters(twin.rig.rank());
                         twin.pass();
                         twin.step();
                         CHECK(machine.counters(twin.rig.rank()).collectives - before.collectives == collectives);
                         CHECK(machine.counters(twin.rig.rank()).transfers == before.transfers);
                       });
  }
}

TEST_CASE("gathers use NCCL's all-gather, and reductions its reduce-scatter only on request") {
  for (const bool reduce_scatter : {false, true}) {
    const stand_in::Machine machine;
    harness::run(composition({.reduce_scatter = reduce_scatter}), tower(1, 1000), {3, {.stage = 2}}, [&](Rig& rig) {
      const stand_in::Counters before = machine.counters(rig.rank());
      quiet_step(machine, rig);
      CHECK(machine.counters(rig.rank()).collectives - before.collectives == (reduce_scatter ? 2 : 1));
      CHECK(machine.counters(rig.rank()).transfers - before.transfers == (reduce_scatter ? 0 : 4));
    });
  }
}

}  // namespace
}  // namespace gpus
