// Whether a plan fits a machine, how long its step takes, and what bounds it.
#pragma once

#include <cstdint>
#include <optional>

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
ZEROCORE_DETAIL_CORE void check_forecast(const MachineSpec& machine, const Workload& work);
}

ZEROCORE_DETAIL_CORE Forecast forecast(const Plan& plan, const MachineSpec& machine, const Workload& work = {});

}  // namespace zerocore

#if defined(ZEROCORE_DETAIL_DEFINES_CORE)
#include <zerocore/forecast.ipp>
#endif
