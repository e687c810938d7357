#pragma once

#include <cstdint>

#include <zerocore/layout/memory_usage.hpp>

namespace zerocore {
namespace detail {

struct Traffic {
  std::int64_t gpu = 0;   ///< In the GPU's memory.
  std::int64_t host = 0;  ///< By the host's cores.
  std::int64_t up = 0;    ///< Across the bus, to the GPU,
  std::int64_t down = 0;  ///< and from it.
  std::int64_t disk = 0;
  std::int64_t sent = 0;  ///< To other ranks.

  friend Traffic operator+(const Traffic& a, const Traffic& b) {
    return {a.gpu + b.gpu, a.host + b.host, a.up + b.up, a.down + b.down, a.disk + b.disk, a.sent + b.sent};
  }
};

/// The bytes that each phase of a step moves on one rank.
struct StepCosts {
  std::int64_t parameters = 0;   ///< Of the model that this rank computes with.
  bool deferred = false;         ///< See Options::defer_update.
  Traffic gathers;               ///< Of every unit once.
  Traffic first_commits;         ///< Of the step's first pass.
  Traffic later_commits;         ///< Of each other pass.
  Traffic update_after_one;      ///< All that follows a step's only pass,
  Traffic update_after_several;  ///< or its last.
};

}  // namespace detail

/// What one rank will hold and send. Its state is exact. Its buffers suppose that one unit at a time is gathered and
/// open, besides those prefetched and those still being reduced. Under a rule such as Muon, ranks own different
/// matrices: these are one rank's figures.
class Plan : public MemoryUsage {
 public:
  Plan(const MemoryUsage& memory, std::int64_t sent, const detail::StepCosts& costs = {}, std::int64_t nccl = 0)
      : MemoryUsage(memory), sent_(sent), nccl_(nccl), costs_(costs) {}

  /// An estimate of NCCL's own buffers. They count among the device's buffers here, but not in `memory()` or a budget.
  [[nodiscard]] std::int64_t nccl_bytes() const { return nccl_; }

  /// Weights, gradients and matrices sent to other ranks in a step of one pass, which gathers each unit twice.
  [[nodiscard]] std::int64_t sent_bytes() const { return sent_; }

  friend const detail::StepCosts& costs_of(const Plan& plan) { return plan.costs_; }

 private:
  std::int64_t sent_;
  std::int64_t nccl_;
  detail::StepCosts costs_;
};

}  // namespace zerocore
