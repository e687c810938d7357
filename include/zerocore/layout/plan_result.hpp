#pragma once

#include <cstdint>

#include <zerocore/layout/memory_usage.hpp>
#include <zerocore/layout/step_costs.hpp>

namespace zerocore {

/// What one rank will hold and send. Its state is exact. Its buffers suppose that one unit at a time is gathered and
/// open, besides those prefetched and those still being reduced. Under a rule such as Muon, ranks own different
/// matrices: these are one rank's figures.
class Plan : public MemoryUsage {
 public:
  Plan(const MemoryUsage& memory, std::int64_t sent, const detail::StepCosts& costs = {})
      : MemoryUsage(memory), sent_(sent), costs_(costs) {}

  /// Weights, gradients and matrices sent to other ranks in a step of one pass, which gathers each unit twice.
  [[nodiscard]] std::int64_t sent_bytes() const { return sent_; }

  friend const detail::StepCosts& costs_of(const Plan& plan) { return plan.costs_; }

 private:
  std::int64_t sent_;
  detail::StepCosts costs_;
};

}  // namespace zerocore
