// Whether a plan fits a machine, how long its step takes, and what bounds it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <utility>

#include <zerocore/layout/plan_result.hpp>
#include <zerocore/model/fields.hpp>

namespace zerocore {

/// One rank's share of a machine, in bytes, and bytes per second. Give the speeds that are sustained, not the peaks.
struct MachineSpec {
  double gpu_bytes = 80e9;
  double host_bytes = 256e9;
  double disk_bytes = 0;
  double flops = 400e12;  ///< In the model's forward and backward passes.
  double gpu_bandwidth = 2500e9;
  double host_bandwidth = 200e9;
  double bus_bandwidth = 50e9;  ///< In each direction.
  double disk_bandwidth = 6e9;  ///< Of reads and writes together.
  double network_bandwidth = 50e9;
};

/// One rank's work in a step.
struct Workload {
  std::int64_t tokens = 32768;  ///< Of all its passes together.
  int passes = 1;
  double activation_bytes = 0;  ///< What the model itself needs where it computes.
  /// For each token and parameter: 2 in the forward pass and the rest in the backward pass. Recomputation makes it 8.
  double flops_per_parameter = 6;
};

enum class Bottleneck { compute, gpu_memory, host_memory, bus, disk, network };

constexpr const char* to_string(Bottleneck bottleneck) {
  constexpr const char* names[] = {"compute", "GPU memory", "host memory", "bus", "disk", "network"};
  return names[static_cast<int>(bottleneck)];
}

/// An estimate, which supposes that each part of a step takes as long as its busiest resource.
struct Forecast {
  std::optional<Memory> exceeded{};  ///< The first memory that is too small, if any.
  double seconds = 0;
  Bottleneck bottleneck = Bottleneck::compute;  ///< The resource that sets the pace for the most time.
  double idle_share = 0;                        ///< Of the step, in which the model does not compute.

  [[nodiscard]] bool fits() const { return !exceeded; }
};

namespace detail {

inline void check_forecast(const MachineSpec& machine, const Workload& work) {
  for (const auto& [name, value] : {std::pair("flops", machine.flops),
                                    {"gpu_bandwidth", machine.gpu_bandwidth},
                                    {"host_bandwidth", machine.host_bandwidth},
                                    {"bus_bandwidth", machine.bus_bandwidth},
                                    {"disk_bandwidth", machine.disk_bandwidth},
                                    {"network_bandwidth", machine.network_bandwidth},
                                    {"tokens", static_cast<double>(work.tokens)},
                                    {"passes", work.passes},
                                    {"flops_per_parameter - 2", work.flops_per_parameter - 2}}) {
    positive(name, value);
  }
  for (const auto& [name, value] : {std::pair("gpu_bytes", machine.gpu_bytes),
                                    {"host_bytes", machine.host_bytes},
                                    {"disk_bytes", machine.disk_bytes},
                                    {"activation_bytes", work.activation_bytes}}) {
    if (!(value >= 0 && value < 1e18)) throw UsageError(text(name, " is ", value, ", but must be from 0 to 1e18"));
  }
}

}  // namespace detail

inline Forecast forecast(const Plan& plan, const MachineSpec& machine, const Workload& work = {}) {
  detail::check_forecast(machine, work);
  const detail::StepCosts& costs = costs_of(plan);
  Forecast result;
  const Memory computing = plan.bytes(Memory::device) > 0 ? Memory::device : Memory::host;
  for (const auto& [memory, room] : {std::pair(Memory::disk, machine.disk_bytes),
                                     {Memory::host, machine.host_bytes},
                                     {Memory::device, machine.gpu_bytes}}) {
    if (static_cast<double>(plan.bytes(memory)) + (memory == computing ? work.activation_bytes : 0) > room)
      result.exceeded = memory;
  }

  std::array<double, 6> paced{};
  const auto add = [&](int times, double compute, const detail::Traffic& bytes) {
    const auto at = [](std::int64_t count, double speed) { return static_cast<double>(count) / speed; };
    const double in_gpu = at(bytes.gpu, machine.gpu_bandwidth);
    const std::array<double, 6> seconds{compute >= in_gpu ? compute + in_gpu : 0,
                                        compute + in_gpu,
                                        at(bytes.host + bytes.up + bytes.down + bytes.disk, machine.host_bandwidth),
                                        at(std::max(bytes.up, bytes.down), machine.bus_bandwidth),
                                        at(bytes.disk, machine.disk_bandwidth),
                                        at(bytes.sent, machine.network_bandwidth)};
    const auto* const busiest = std::max_element(seconds.data(), seconds.data() + seconds.size());
    paced[static_cast<std::size_t>(busiest - seconds.data())] += times * *busiest;
    result.seconds += times * *busiest;
  };
  const double unit = static_cast<double>(costs.parameters) * static_cast<double>(work.tokens) / machine.flops;
  const double forward = 2 * unit / work.passes, backward = (work.flops_per_parameter - 2) * unit / work.passes;
  const detail::Traffic update = work.passes == 1 ? costs.update_after_one : costs.update_after_several;
  add(costs.deferred ? 1 : 0, forward, costs.gathers + update);
  add(costs.deferred ? 0 : 1, 0, update);
  add(work.passes - (costs.deferred ? 1 : 0), forward, costs.gathers);
  add(1, backward, costs.gathers + costs.first_commits);
  add(work.passes - 1, backward, costs.gathers + costs.later_commits);
  result.bottleneck = static_cast<Bottleneck>(std::ranges::max_element(paced) - paced.begin());
  if (result.seconds > 0) result.idle_share = std::max(0.0, 1 - work.flops_per_parameter * unit / result.seconds);
  return result;
}

}  // namespace zerocore
