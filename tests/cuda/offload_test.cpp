// What offloading costs, as the stand-in counts it and as its clock simulates it.

#include <sched.h>

#include <iomanip>

#include <zerocore/cuda.cuh>
#include <zerocore/device/host_threads.hpp>
#include <zerocore/engine/memory/allocator.hpp>
#include <zerocore/zerocore.hpp>

#include "cuda/workloads.hpp"
#include "plan/models.hpp"
#include "support/described.hpp"

namespace gpus {
namespace {

using harness::Rig;

TEST_CASE("under CpuPlacement a gradient crosses the bus once, in 16 bits, and so does a new weight") {
  constexpr std::size_t elements = 20480;
  for (const std::size_t passes : {1U, 4U}) {
    const stand_in::Machine machine;
    harness::run(composition({Placement::cpu}), tower(5, elements / 5), {}, [&](Rig& rig) {
      for (int step = 0; step < 3; ++step) {
        const stand_in::Counters before = machine.counters();
        for (std::size_t pass = 0; pass < passes; ++pass) quiet_pass(rig);
        CHECK(rig.step().applied());
        CHECK(machine.counters().downloaded_bytes - before.downloaded_bytes == 2 * passes * elements);
        CHECK(machine.counters().uploaded_bytes - before.uploaded_bytes == 2 * elements);
      }
    });
  }
}

/// It starts with all that fits on the device.
harness::Composition told_of_a_small_model() {
  return composition({.placement = Placement::automatic, .automatic = {.model_bytes = 1}});
}

TEST_CASE("when all fits, AutoPlacement copies nothing after the first step, or at all if it was told so") {
  const stand_in::Machine machine({.hollow = true});
  constexpr std::size_t elements = 1 << 23;
  harness::run(told_of_a_small_model(), tower(4, elements / 4), {}, [&](Rig& rig) {
    CHECK(machine.counters().pinned_bytes < 0.6 * elements);  // a window of 2 MiB, and the launches' tables
    CHECK(quiet_step(machine, rig).copied_bytes == 0);
  });
  harness::run(composition({Placement::automatic}), tower(4, elements / 4), {}, [&](Rig& rig) {
    quiet_step(machine, rig);
    CHECK(quiet_step(machine, rig).copied_bytes == 0);
  });
}

TEST_CASE("AutoPlacement gives way during the first forward pass, as the activations grow") {
  constexpr std::int64_t device_bytes = 1 << 21, units = 24, activation_bytes = device_bytes / 40;
  for (const int stage : {2, 3}) {
    const stand_in::Machine machine({.device_bytes = device_bytes});
    harness::run_twins(told_of_a_small_model(), tower(units, 4096), {1, {.stage = stage}}, [&](harness::Twin& twin) {
      CHECK(twin.rig.memory().bytes(zc::Memory::device) > device_bytes / 2);
      std::vector<std::unique_ptr<void, zc::detail::CudaFree>> activations;
      for (std::size_t unit = 0; unit < units; ++unit) {
        const Rig::Weights weights = twin.rig.gather(unit);
        for (int half = 0; half < 2; ++half) {
          activations.push_back(
              {zc::detail::cuda_allocate(zc::Memory::device, activation_bytes / 2), {zc::Memory::device}});
          REQUIRE(activations.back() != nullptr);
        }
      }
      twin.pass();
      twin.step();
    });
  }
}

TEST_CASE("if a rank has no room to wake in, all stay asleep and can try again") {
  const stand_in::Machine machine({.device_bytes = 1 << 20});
  harness::run_twins(composition({}), tower(4, 8192), {2}, [&](harness::Twin& twin) {
    twin.pass();
    twin.step();
    twin.rig.optimizer().sleep();
    const std::size_t left = (1 << 20) - machine.counters(twin.rig.rank()).device_bytes;
    void* const cache =
        twin.rig.rank() == 1 ? zc::detail::cuda_allocate(zc::Memory::device, std::int64_t(left) - 100'000) : nullptr;
    harness::check_throws<zc::OutOfMemory>([&] { twin.rig.optimizer().wake(); }, {"rank 1"});
    CHECK(twin.rig.memory().bytes(zc::Memory::device) == 0);
    cudaFree(cache);
    twin.rig.optimizer().wake();
  });
}

/// A GPU whose NUMA node has one of this thread's cores.
struct NearOneCore : zc::CudaDevice {
  std::size_t core;
  std::shared_ptr<std::set<int>> widths = std::make_shared<std::set<int>>();

  static int allowed_cores() { return static_cast<int>(zc::detail::Cores::of_this_thread().allowed.count()); }

  [[nodiscard]] zc::detail::CoreSet nearest_cores() const { return zc::detail::CoreSet().set(core); }
  [[nodiscard]] void* allocate(zc::Memory memory, std::int64_t bytes) const {
    if (memory == zc::Memory::host) widths->insert(allowed_cores());
    return CudaDevice::allocate(memory, bytes);
  }
};

TEST_CASE("pinned memory is taken, and host threads work, on the cores nearest to the GPU") {
  const int usual = NearOneCore::allowed_cores();
  if (usual == 1) {
    MESSAGE("SKIPPED: this process has one core");
    return;
  }
  const stand_in::Machine machine({.numa_node = 0});
  NearOneCore gpu{{}, static_cast<std::size_t>(sched_getcpu())};
  zc::detail::BoundHardware<NearOneCore> hardware(gpu);
  const zc::detail::HostLoops loops(zc::InstructionSet::portable, 2, hardware.nearest_cores());
  zc::detail::Streams streams(hardware.accelerator(), loops, zc::Seconds(1));
  zc::detail::Allocator(hardware, streams, {}, 0).allocate(zc::Memory::host, zc::MemoryKind::buffers, 256, "a test");
  CHECK(*gpu.widths == std::set{1});
  std::vector<int> cores(64);
  loops.for_each(cores.size(), 1 << 20, [&](std::size_t i) { cores[i] = sched_getcpu(); });
  CHECK(std::ranges::count(cores, static_cast<int>(gpu.core)) == 64);
  CHECK(NearOneCore::allowed_cores() == usual);
  CHECK(zc::CudaDevice().nearest_cores() == zc::detail::cores_of_numa_node(0));
}

/// Sizes and speeds are both divided by this, which leaves every time as it is.
constexpr std::int64_t shrink = 2048;

struct ShrunkLlama {
  static void describe(zc::Manifest& manifest) {
    const zc::Manifest full = llama3_8b();
    for (std::size_t p = 0; p < full.parameter_count(); ++p) {
      const zc::UnitId unit = full.unit(zc::ParamId(p));
      if (unit.index() == manifest.unit_count()) manifest.add_unit(full.name(unit));
      manifest.add(unit, {full.name(zc::ParamId(p)), {full.size(zc::ParamId(p)) / shrink}});
    }
  }
  static void initialize(zc::ParamId, std::int64_t, std::span<float>) {}
};

/// Charges the host's work to the clock.
struct HostClock {
  stand_in::Machine* machine;
  double bandwidth;

  static void begin(const zc::Event&) {}
  void end(const zc::Event& event) const { machine->work_on_host(static_cast<double>(event.host_bytes) / bandwidth); }
};

struct Scenario {
  const char* name;
  zc::MachineSpec spec;
  int stage;
  int passes;
  bool deferring;
  double gpu_share = 0;
};

/// The share of a steady step in which the model does not compute. A lookup in the embedding takes no time.
double simulated_idle_share(const Scenario& run) {
  using P = zc::Policies<zc::Device<zc::CudaDevice>, zc::Placement<zc::CpuPlacement>,
                         zc::Sharding<harness::ChosenPlans>, zc::Observer<HostClock>>;
  stand_in::Machine machine(
      {.hollow = true, .speeds = {{run.spec.bus_bandwidth / shrink, run.spec.gpu_bandwidth / shrink}}});
  ShrunkLlama model;
  zc::ShardedOptimizer<ShrunkLlama, P> optimizer(
      model, {.chunk_bytes = (32 << 20) / shrink, .threads = 1, .defer_update = run.deferring},
      zc::CpuPlacement{run.gpu_share}, harness::ChosenPlans({1, {.stage = run.stage}}),
      HostClock{&machine, run.spec.host_bandwidth / shrink});
  const zc::Manifest& manifest = optimizer.manifest();
  double busy = 0, began = 0;
  const auto compute = [&](zc::UnitId unit, double flops_each) {
    double seconds = 0;
    for (const zc::ParamId param : manifest.parameters(unit))
      seconds += flops_each * static_cast<double>(manifest.size(param) * shrink) * 32768 / run.passes / run.spec.flops;
    if (unit.index() == 0) return;
    machine.work_on_device(cudaStreamLegacy, seconds);
    busy += seconds;
  };
  for (int step = 0; step < 3; ++step) {
    busy = 0;
    began = machine.seconds();
    for (int pass = 0; pass < run.passes; ++pass) {
      for (std::size_t unit = 0; unit < manifest.unit_count(); ++unit)
        compute(optimizer.gather(zc::UnitId(unit)).unit(), 2);
      zc::Pass backward = optimizer.begin_pass();
      for (std::size_t unit = manifest.unit_count(); unit-- > 0;) {
        const zc::Weights weights = optimizer.gather(zc::UnitId(unit));
        zc::Gradients open = backward.open(weights.unit());
        for (const zc::ParamId param : manifest.parameters(open.unit())) static_cast<void>(open.view<zc::bf16>(param));
        compute(open.unit(), 4);
        open.commit();
      }
      backward.finish();
    }
    REQUIRE(optimizer.step().applied());
  }
  return 1 - busy / (machine.seconds() - began);
}

// docs/performance.md has these figures. To print them: cuda_test -tc='simulated*'
TEST_CASE("simulated: with a deferred update, the GPU idles for under a tenth of a step of Llama 3 8B") {
  const zc::MachineSpec server,
      desktop{.flops = 100e12, .gpu_bandwidth = 900e9, .host_bandwidth = 70e9, .bus_bandwidth = 25e9};
  const auto idle = [](const Scenario& run) {
    const double share = simulated_idle_share(run);
    MESSAGE(zc::detail::text(run.name, ", stage ", run.stage, ", passes ", run.passes,
                             run.deferring ? ", deferred" : "", ", gpu_share ", run.gpu_share, ": idle ",
                             std::setprecision(3), 100 * share, "%"));
    return share;
  };
  CHECK(idle({"server", server, 2, 1, false}) > 0.2);
  CHECK(idle({"server", server, 2, 1, true}) < 0.1);
  CHECK(idle({"desktop", desktop, 3, 1, false}) > 0.15);
  CHECK(idle({"desktop", desktop, 3, 1, true}) < 0.1);
  CHECK(idle({"desktop", desktop, 3, 4, true}) < 0.25);
  // Only the first of several forward passes can hide the update.
  const double on_host = idle({"server", server, 2, 4, true});
  CHECK(on_host < 0.25);
  CHECK(idle({"server", server, 2, 4, true, 0.25}) < on_host);
}

}  // namespace
}  // namespace gpus
