#pragma once

#include <algorithm>
#include <array>
#include <utility>

namespace zerocore {
namespace detail {

ZEROCORE_DETAIL_RARE_CORE void check_forecast(const MachineSpec& machine, const Workload& work) {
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
    if (!(value >= 0 && value < 1e18)) fail<UsageError>(name, " is ", value, ", but must be from 0 to 1e18");
  }
}

}  // namespace detail

ZEROCORE_DETAIL_RARE_CORE Forecast forecast(const Plan& plan, const MachineSpec& machine, const Workload& work) {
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
