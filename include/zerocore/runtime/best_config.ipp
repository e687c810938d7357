#include <optional>
#include <vector>

#include <zerocore/runtime/any_optimizer.hpp>

namespace zerocore {
namespace {

/// The simplest come first.
std::vector<Config> placements(const Manifest& manifest, int ranks, Config config, const MachineSpec& machine,
                               const Workload& work) {
  std::vector<Config> all;
  const auto offer = [&](Config::Placement placement) {
    config.placement = placement;
    all.push_back(config);
  };
  const bool on_gpu = config.device == Config::Device::cuda;
  const std::vector<double> shares = on_gpu ? std::vector{0.0, 0.25, 0.5, 0.75, 1.0} : std::vector{0.0};
  if (on_gpu) offer(Config::Placement::cuda);
  for (const double share : shares) {
    config.cpu_placement.gpu_share = share;
    offer(Config::Placement::cpu);
  }
  config.cpu_placement = {};
  if (const auto budget = static_cast<std::int64_t>(machine.gpu_bytes - work.activation_bytes); on_gpu && budget > 0) {
    config.auto_placement.budget = budget;
    offer(Config::Placement::automatic);
    config.auto_placement.budget.reset();
  }
  if (machine.disk_bytes == 0) return all;

  config.placement = Config::Placement::disk;
  config.disk_placement.resident_bytes = 0;
  const double spare = machine.host_bytes - (on_gpu ? 0 : work.activation_bytes) -
                       static_cast<double>(plan(manifest, ranks, config).bytes(Memory::host));
  // Below stage 3 a chunk takes an eighth more on the host than on the GPU, or more with a small storage.
  for (const double used : {1.0, 0.85, 0.7}) {
    config.disk_placement.resident_bytes = static_cast<std::int64_t>(std::max(0.0, used * spare));
    offer(Config::Placement::disk);
  }
  return all;
}

}  // namespace

std::optional<Config> best_config(const Manifest& manifest, int ranks, const Config& base, const MachineSpec& machine,
                                  const Workload& work) {
  detail::check_forecast(machine, work);
  constexpr double worth_a_change = 0.95;  // a forecast is no finer
  std::optional<Config> best;
  double seconds = 0;
  Config config = base;
  for (const bool deferring : {false, true}) {
    for (const int stage : {2, 3, 1, 0}) {
      config.options.defer_update = deferring;
      config.stage = stage;
      for (const Config& candidate : placements(manifest, ranks, config, machine, work)) {
        const Forecast found = forecast(plan(manifest, ranks, candidate), machine, work);
        if (!found.fits() || (best && found.seconds >= worth_a_change * seconds)) continue;
        best = candidate;
        seconds = found.seconds;
      }
    }
  }
  return best;
}

}  // namespace zerocore
