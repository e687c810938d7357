// What a steady step makes the host do, as the stand-in counts it.
#include <latch>

#include <zerocore/plan.hpp>
#include <zerocore/sharding/zero.hpp>

#include "cuda/steady_run.hpp"
#include "cuda/workloads.hpp"

namespace gpus {
namespace {

using harness::Setup;

struct Waits {
  std::size_t for_gpu;
  int for_ranks;
};

Waits waits_in(const stand_in::Machine& machine, SteadyRun& run, const std::function<void()>& work) {
  const Waits before{machine.counters(run.comm.rank()).host_waits, *run.comm.exchanges};
  work();
  return {machine.counters(run.comm.rank()).host_waits - before.for_gpu, *run.comm.exchanges - before.for_ranks};
}

TEST_CASE("a steady step never waits for the GPU, and has a round for its forward pass, its backward pass and itself") {
  for (const Setup& setup : steady_setups()) {
    const stand_in::Machine machine({.schedule = stand_in::Schedule::stubborn});
    run_steadily(tower(6, 300), setup, [&](SteadyRun& run) {
      for (int step = 0; step < 3; ++step) run.step();
      const Waits waits = waits_in(machine, run, [&] {
        for (int step = 0; step < 4; ++step) run.step();
      });
      CHECK(waits.for_gpu == 0);
      CHECK(waits.for_ranks == (setup.ranks == 1 ? 0 : 4 * std::max(setup.plan.stage, 1)));
      run.check();
    });
  }
}

TEST_CASE("a replay waits for no rank, and for the GPU only when it is eight steps ahead") {
  const stand_in::Machine machine({.schedule = stand_in::Schedule::stubborn});
  run_steadily(tower(3, 300), harness::busy_setup(2, {.stage = 3}), [&](SteadyRun& run) {
    zc::CapturedStep step = run.capture();
    const auto replay = [&] {
      run.feed();
      run.expect(step.replay());
    };
    const Waits waits = waits_in(machine, run, [&] {
      for (int turn = 0; turn < 8; ++turn) replay();
    });
    CHECK(waits.for_gpu == 0);
    CHECK(waits.for_ranks == 0);
    CHECK(waits_in(machine, run, replay).for_ranks == 0);
    run.check();
  });
}

TEST_CASE("no queued or replayed step is applied from an aborted transfer") {
  for (const bool replaying : {false, true}) {
    stand_in::Machine machine({.schedule = stand_in::Schedule::stubborn});
    Setup setup = harness::busy_setup(2, {.stage = 2});
    setup.options.timeout = zc::Seconds(0.5);
    std::latch healthy(2);
    run_steadily(tower(2, 300), setup, [&](SteadyRun& run) {
      std::optional<zc::CapturedStep> step;
      if (replaying) step = run.capture();
      for (int turn = 0; turn < 2; ++turn) run.step();
      CHECK(cudaStreamSynchronize(run.stream.get()) == cudaSuccess);
      healthy.arrive_and_wait();
      machine.cut_off(1);
      if (!replaying) run.backward();
      const zc::StepResult result = replaying ? step->replay() : run.optimizer().step();
      harness::check_throws<zc::CommError>([&] { static_cast<void>(result.applied()); }, {"aborted", "not applied"});
    });
  }
}

TEST_CASE("the pool has its arena from the start, so a framework's cache may take all other memory") {
  constexpr std::int64_t device_bytes = 1 << 21;
  for (const int stage : {2, 3}) {
    const stand_in::Machine machine({.device_bytes = device_bytes, .hollow = true});
    const harness::Description model = harness::sized_model({5200, 8000, 8000, 8000, 8000, 8000, 5300}, true);
    harness::run(composition({}), model, {2, {.stage = stage}}, [&](harness::Rig& rig) {
      const auto left = device_bytes - static_cast<std::int64_t>(machine.counters(rig.rank()).device_bytes);
      const auto cache = zc::detail::gpu::reserve_workspace(zc::Memory::device, left);
      for (int step = 0; step < 5; ++step) quiet_step(machine, rig);
      CHECK(machine.counters(rig.rank()).failed_allocations == 0);
    });
  }
}

TEST_CASE("plan counts what NCCL takes for an all-to-all among 8 GPUs") {
  zc::Manifest manifest;
  harness::DescribedModel{tower(1, 1024)}.describe(manifest);
  using OnGpus = zc::Policies<zc::Device<zc::PlannedGpu>, zc::Sharding<zc::Zero2>>;
  constexpr double reported = 3.28e9;  // on 8 H100s, in NCCL's issue 1685
  for (const int ranks : {8, 64}) {
    const zc::Plan plan = zc::plan<OnGpus>(manifest, ranks);
    CHECK(static_cast<double>(plan.nccl_bytes()) == doctest::Approx(reported).epsilon(0.02));
    CHECK(plan.bytes(zc::MemoryKind::buffers, zc::Memory::device) > plan.nccl_bytes());
  }
  CHECK(zc::plan<OnGpus>(manifest, 1).nccl_bytes() == 0);
  CHECK(zc::plan(manifest, 8).nccl_bytes() == 0);
}

TEST_CASE("an optimizer is destroyed within its deadline, though another library's kernel blocks all clean-up") {
  for (const bool unwinding : {false, true}) {
    stand_in::Machine machine;
    Setup setup{2, {.stage = 2}};
    setup.options.timeout = zc::Seconds(0.5);
    std::latch trained(2), destroyed(2);
    run_steadily(tower(2, 300), setup, [&](SteadyRun& run) {
      run.step();
      run.check();
      trained.arrive_and_wait();
      machine.hang_a_kernel(run.comm.rank());
      const auto destroy = [&] {
        const std::shared_ptr<void> at_exit(nullptr, [&](void*) { run.destroy(); });
        if (unwinding) throw std::runtime_error("a rank has died");
      };
      unwinding ? harness::check_throws<std::runtime_error>(destroy, {"died"}) : destroy();
      destroyed.arrive_and_wait();
      machine.hang_a_kernel(run.comm.rank(), false);
    });
    CHECK(zc::detail::poll_until(zc::Seconds(30), [&] { return machine.is_empty(); }));
  }
}

}  // namespace
}  // namespace gpus
