#include <stdexcept>

#include <zerocore/kernels/cuda/cuda_handles.hpp>

#include "cuda/workloads.hpp"

namespace gpus {
namespace {

using harness::Rig;
using harness::Twin;

constexpr std::int64_t unit_size = 4096;
constexpr std::int64_t unit_state = unit_size * state_bytes_per_element;

std::int64_t units_on_device(Rig& rig) {
  return rig.memory().bytes(zc::MemoryKind::moments, zc::Memory::device) * rig.ranks() / (8 * unit_size);
}

harness::Composition with_budget(std::int64_t budget) {
  return composition({.placement = Placement::automatic, .automatic = {.budget = budget, .patience = 3}});
}

TEST_CASE("a model whose state is five times the device's memory trains") {
  constexpr std::int64_t device_bytes = 1 << 20, units = 5 * device_bytes / unit_state;
  for (const Placement placement : {Placement::cpu, Placement::automatic}) {
    const stand_in::Machine machine({.device_bytes = device_bytes, .phantom_bytes = 30'000});
    harness::run_twins(composition({placement}), tower(units, unit_size), {1, {.stage = 3}}, [&](Twin& twin) {
      for (int step = 0; step < 2; ++step) {
        twin.pass();
        twin.step();
      }
      if (placement == Placement::automatic) CHECK(units_on_device(twin.rig) >= 6);
    });
  }
}

TEST_CASE("a placement that fails after a step lets it stand, and all ranks refuse the next") {
  for (int stage = 0; stage <= 3; ++stage) {
    const auto fail_once = [calls = 0](int rank) mutable {
      if (rank == 1 && calls++ == 0) throw std::domain_error("no plan");
    };
    const harness::Composition failing =
        composition({.placement = Placement::automatic, .before_rebalance = fail_once});
    harness::run_twins(failing, tower(2, 300), {2, {.stage = stage}}, [](Twin& twin) {
      twin.pass();
      CHECK(twin.step().applied());
      twin.rig.give(0, harness::Values(300, 1));
      harness::check_throws([&] { twin.rig.step(); }, {"rank 1 failed in rebalance()", "no plan", "were dropped"});
      twin.pass();
      CHECK(twin.step().applied());
    });
  }
}

TEST_CASE("a unit that cannot fit gives an OutOfMemory that says so, and the others go on") {
  harness::Description model = harness::sized_model({100, 100'000}, true);
  model.tensors[1].trainable = false;
  harness::run(with_budget(150'000), model, {1, {.stage = 3}}, [](Rig& rig) {
    harness::check_throws<zc::OutOfMemory>([&] { static_cast<void>(rig.gather(1)); },
                                           {"'unit1'", "does not fit", "150000"});
    rig.give(0, harness::Values(100, 1));
    CHECK(rig.step().applied());
  });
}

TEST_CASE("after its first step AutoPlacement keeps to its budget, and copies less the more room it has") {
  for (const int stage : {2, 3}) {
    const auto most_copied = [&](const harness::Composition& composition, std::int64_t budget) {
      const stand_in::Machine machine;
      std::size_t most = 0;
      harness::run(composition, tower(10, unit_size), {2, {.stage = stage}}, [&](Rig& rig) {
        for (int step = 0; step < 6; ++step) {
          const Cost cost = quiet_step(machine, rig);
          CHECK(rig.memory().bytes(zc::Memory::device) <= budget);
          if (step > 0 && rig.rank() == 0) most = std::max(most, cost.copied_bytes);
        }
      });
      return most;
    };
    std::size_t before = most_copied(composition({Placement::cpu}), INT64_MAX);
    for (const std::int64_t budget : {3 * unit_state, 4 * unit_state, 5 * unit_state, 7 * unit_state}) {
      const std::size_t copied = most_copied(with_budget(budget), budget);
      CHECK(copied < before);
      before = copied;
    }
    CHECK(before == most_copied(composition({Placement::cuda}), INT64_MAX));
  }
}

TEST_CASE("AutoPlacement gives way when the model grows, and takes the room back once it stays free") {
  const stand_in::Machine machine({.device_bytes = 1 << 20});
  const Choice choice{.placement = Placement::automatic, .automatic = {.headroom = 0.3, .patience = 3}};
  harness::run(composition(choice), tower(12, unit_size), {1, {.stage = 3}}, [&](Rig& rig) {
    quiet_step(machine, rig);
    const std::int64_t at_first = units_on_device(rig);
    void* const activations = zc::detail::cuda_allocate(zc::Memory::device, 5 * unit_state / 2);
    REQUIRE(activations != nullptr);
    quiet_pass(rig);
    cudaFree(activations);
    rig.step();
    const std::int64_t squeezed = units_on_device(rig);
    CHECK(squeezed < at_first);
    for (int step = 1; step <= 3; ++step) {
      quiet_step(machine, rig);
      CHECK(units_on_device(rig) == (step < 3 ? squeezed : at_first));
    }
  });
}

TEST_CASE("by default AutoPlacement leaves room for a model that allocates all its activations at once") {
  for (int stage = 0; stage <= 3; ++stage) {
    const stand_in::Machine machine({.device_bytes = 1 << 21});
    harness::run(composition({Placement::automatic}), tower(20, unit_size), {1, {.stage = stage}}, [&](Rig& rig) {
      for (int step = 0; step < 8; ++step) {
        void* const activations = zc::detail::cuda_allocate(zc::Memory::device, 1 << 20);
        REQUIRE(activations != nullptr);
        quiet_pass(rig);
        cudaFree(activations);
        CHECK(rig.step().applied());
      }
      CHECK(units_on_device(rig) > 0);
    });
  }
}

TEST_CASE("AutoPlacement follows the model to other units, but not back and forth") {
  const stand_in::Machine machine;
  harness::run(with_budget(3 * unit_state), tower(4, unit_size), {1, {.stage = 3}}, [&](Rig& rig) {
    quiet_step(machine, rig, {2, 3});
    REQUIRE(units_on_device(rig) == 2);
    for (int round = 0; round < 4; ++round) {
      CHECK(quiet_step(machine, rig, {0, 1}).allocations == 0);
      CHECK(quiet_step(machine, rig, {2, 3}).allocations == 0);
    }
    for (int step = 0; step < 3; ++step) CHECK(quiet_step(machine, rig, {0, 1}).copied_bytes > 0);
    CHECK(quiet_step(machine, rig, {0, 1}).copied_bytes == 0);
  });
}

TEST_CASE("AutoPlacement evicts the chunk on the device whose next use is farthest away") {
  const zc::ChunkInfo chunks[] = {{.index = 0, .home = zc::Memory::device, .next_use = 2},
                                  {.index = 1, .home = zc::Memory::device, .next_use = 7},
                                  {.index = 2, .home = zc::Memory::host, .next_use = 9},
                                  {.index = 3, .home = zc::Memory::device, .next_use = 0}};
  CHECK(zc::AutoPlacement::evict({chunks}) == 1);
  CHECK(!zc::AutoPlacement::evict({std::span(chunks).subspan(2, 1)}));
}

TEST_CASE("a chunk that is evicted in the middle of a step takes its gradients along") {
  for (int stage = 0; stage <= 3; ++stage) {
    harness::Composition uneven = with_budget(4 * unit_state);
    uneven.make = [](const harness::Composition& self, const auto& model, const auto& setup, zc::ThreadComm comm) {
      return with_budget((comm.rank() == 0 ? 5 : 9) * unit_state / 2 + (setup.plan.stage < 3 ? 2 * unit_state : 0))
          .make(self, model, setup, comm);
    };
    harness::run_twins(uneven, tower(6, unit_size), harness::busy_setup(2, {.stage = stage}), [](Twin& twin) {
      twin.pass();
      twin.step();
      twin.pass();
      const std::int64_t before = units_on_device(twin.rig);
      const auto pass = twin.rig.begin_pass();
      std::vector<Rig::Gradients> open;
      for (int i = 0; i < 12; ++i) {
        static_cast<void>(open.emplace_back(pass.open(5)).address(5));
        open.back().mark_unused(5);
      }
      if (twin.rig.rank() == 0) CHECK(units_on_device(twin.rig) < before);
      for (const Rig::Gradients& gradients : open) gradients.commit();
      pass.finish();
      twin.step();
    });
  }
}

TEST_CASE("AutoPlacement refuses settings that make no sense") {
  harness::check_throws([] { zc::AutoPlacement({.budget = 0}); }, {"budget"});
  harness::check_throws([] { zc::AutoPlacement({.headroom = 1}); }, {"headroom"});
  harness::check_throws([] { zc::AutoPlacement({.patience = 0}); }, {"patience"});
}

}  // namespace
}  // namespace gpus
