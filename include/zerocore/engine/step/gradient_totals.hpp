// From the statistics of gradients to a step's outcome, for ordinary steps and queued ones.
#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <vector>

#include <zerocore/binding/arithmetic.hpp>
#include <zerocore/binding/composition.hpp>
#include <zerocore/engine/state/progress.hpp>
#include <zerocore/layout/chunk.hpp>
#include <zerocore/options.hpp>

namespace zerocore::detail {

/// For each group, its rule's `largest_gradient` under the present settings.
ZEROCORE_DETAIL_RARE inline std::vector<double> gradient_limits(const Composition& policies) {
  std::vector<double> limits(policies.update->group_count());
  for (std::size_t group = 0; group < limits.size(); ++group)
    limits[group] = policies.arithmetic->rule_of_group(group).largest_gradient(group);
  return limits;
}

/// One piece of a gradient sum.
struct MeasuredPiece {
  const Piece& piece;
  GradientStats stats;
  double factor;  ///< What the sum is to be multiplied by, before clipping.
  double limit;   ///< See gradient_limits.

  /// Still scaled. A denormal can only be one that was copied, not summed. The update takes it as zero.
  [[nodiscard]] double largest() const {
    const bool counts = stats.finite() && (stats.largest_bits & float_infinity) != 0;
    return counts ? static_cast<double>(bit_cast<float>(stats.largest_bits)) : 0;
  }

  [[nodiscard]] float excess() const { return static_cast<float>(std::min(largest() * factor / limit, 0x1p127)); }

  [[nodiscard]] bool overflows() const {
    return !stats.finite() || largest() * factor > static_cast<double>(std::numeric_limits<float>::max());
  }
};

/// What ranks tell each other about a step's gradient. Finiteness has flags of its own.
struct GradientTotals {
  double partial_norm = 0;
  float largest = 0;  ///< Still scaled.
  float excess = 0;   ///< The largest ratio of a gradient to its limit, before clipping.
  bool non_finite = false;
  bool has_nan = false;
  bool discarded = false;
  bool in_halves = false;  ///< A rank has called prepare_step, and so may yet veto.
  bool disk_failed = false;
  std::array<bool, 3> unused{};  ///< So that no byte which is sent is padding.

  void add(const AnyNorm& norm, const MeasuredPiece& measured) {
    const auto& [piece, stats, factor, limit] = measured;
    if (measured.overflows()) {
      non_finite = true;
      has_nan |= stats.has_nan();
      return;
    }
    largest = std::max(largest, static_cast<float>(measured.largest()));
    excess = std::max(excess, measured.excess());
    const double term = norm.measure({piece.param, piece.size, stats.squares * factor * factor,
                                      stats.magnitudes * factor, measured.largest() * factor});
    partial_norm = norm.combine(partial_norm, term);
  }

  /// Merge the ranks' in rank order, so that all get the same bits.
  void merge(const AnyNorm& norm, const GradientTotals& other) {
    partial_norm = norm.combine(partial_norm, other.partial_norm);
    largest = std::max(largest, other.largest);
    excess = std::max(excess, other.excess);
    for (const auto flag : {&GradientTotals::non_finite, &GradientTotals::has_nan, &GradientTotals::discarded,
                            &GradientTotals::in_halves, &GradientTotals::disk_failed})
      this->*flag |= other.*flag;
  }
};

inline double clip_for(const Settings& settings, double norm) {
  return settings.max_grad_norm ? std::min(1.0, *settings.max_grad_norm / (norm + 1e-6)) : 1;
}

/// Tells the scaler of a step that is applied or has overflowed, and counts it.
ZEROCORE_DETAIL_RARE inline void count_step(AnyScaler& scaler, Progress& progress, const GradientTotals& totals,
                                            bool applied, const BitSet& present) {
  const bool may_cure = scaler.update(applied ? ScaleFeedback(false, totals.largest) : ScaleFeedback(true));
  progress.futile_skips = applied || may_cure ? 0 : progress.futile_skips + 1;
  if (!applied) return;
  ++progress.applied_steps;
  for (const ParamId param : present.list<ParamId>()) ++progress.steps[param.index()];
}

}  // namespace zerocore::detail
