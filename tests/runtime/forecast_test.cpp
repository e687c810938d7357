#include <zerocore/runtime.hpp>

#include "engine/fixtures.hpp"
#include "plan/models.hpp"
#include "support/doctest.hpp"

namespace runtime_test {
namespace {

constexpr auto gpu = zc::Config::Device::cuda;
using Where = zc::Config::Placement;

TEST_CASE("the Llama 3 manifests have the published numbers of parameters") {
  CHECK(llama3_8b().element_count() == 8'030'261'248);
  CHECK(llama3_70b().element_count() == 70'553'706'496);
}

TEST_CASE("a plan counts a rank's own experts, and the fullest stage of a pipeline") {
  const zc::Manifest mixtral = mixtral_8x7b(16, 8);
  CHECK(mixtral.element_count() == 46'702'792'704);
  const double experts = 32.0 * 8 * 3 * 4096 * 14'336, shared = 46'702'792'704 - experts;
  const zc::Plan plan = zc::plan(mixtral, 16, zc::Config{});
  CHECK(static_cast<double>(plan.state_bytes()) ==
        doctest::Approx(2 * (shared + experts / 8) + 14 * (shared + experts) / 16).epsilon(1e-4));

  zc::Manifest stages;
  stages.add(stages.add_unit("first", {.ranks = std::vector{0}}), {"small", {128}});
  stages.add(stages.add_unit("last", {.ranks = std::vector{1}}), {"large", {1024}});
  CHECK(zc::plan(stages, 2, zc::Config{}).state_bytes() == 16 * 1024);
}

TEST_CASE("a forecast adds up the parts of a step, each at the pace of its busiest resource") {
  const zc::Manifest manifest = llama3_8b();
  const double n = 8'030'261'248, compute = 6 * n * 32768 / 400e12;
  const auto forecast = [&](const zc::Config& config, const zc::MachineSpec& machine) {
    return zc::forecast(zc::plan(manifest, 1, config), machine);
  };
  const zc::Forecast on_gpu = forecast({.device = gpu}, {});
  CHECK(on_gpu.exceeded == zc::Memory::device);
  CHECK(on_gpu.seconds == doctest::Approx(compute + 26 * n / 2500e9).epsilon(1e-3));

  // The host reads 2 bytes of gradient, reads and writes 12 of state, and the bus reads the new weight.
  const zc::Forecast on_host = forecast({.device = gpu, .placement = Where::cpu}, {});
  CHECK(on_host.fits());
  CHECK(on_host.bottleneck == zc::Bottleneck::compute);
  CHECK(on_host.seconds == doctest::Approx(compute + 28 * n / 200e9).epsilon(1e-3));
  CHECK(forecast({.device = gpu, .placement = Where::cpu, .options = {.defer_update = true}}, {}).idle_share < 1e-9);
  CHECK(forecast({.device = gpu, .placement = Where::cpu}, {.host_bandwidth = 10e9}).bottleneck ==
        zc::Bottleneck::host_memory);
  CHECK(forecast({.device = gpu, .placement = Where::cpu}, {.bus_bandwidth = 1e9}).bottleneck == zc::Bottleneck::bus);

  const zc::Forecast on_disk = forecast({.device = gpu, .placement = Where::disk}, {});
  CHECK(on_disk.exceeded == zc::Memory::disk);
  CHECK(on_disk.bottleneck == zc::Bottleneck::disk);
  CHECK(on_disk.seconds == doctest::Approx(compute / 3 + (2 + 26) * n / 6e9).epsilon(1e-3));
  harness::check_throws([&] { forecast({}, {.bus_bandwidth = 0}); }, {"bus_bandwidth"});
}

TEST_CASE("best_config offloads no further than it must") {
  const auto best = [](const zc::MachineSpec& machine) {
    return zc::best_config(llama3_8b(), 1, {.device = gpu}, machine, {.activation_bytes = 8e9});
  };
  CHECK(best({.gpu_bytes = 160e9}).value().placement == Where::cuda);
  const zc::Config small = best({.gpu_bytes = 24e9}).value();
  CHECK(small.stage == 3);
  CHECK(small.placement == Where::cpu);
  CHECK(small.options.defer_update);
  CHECK(!best({.gpu_bytes = 24e9, .host_bytes = 64e9}));
  const zc::Config spilled = best({.gpu_bytes = 24e9, .host_bytes = 64e9, .disk_bytes = 1e12}).value();
  CHECK(spilled.placement == Where::disk);
  CHECK(spilled.disk_placement.resident_bytes > 50e9);
}

}  // namespace
}  // namespace runtime_test
