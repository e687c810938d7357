#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include <zerocore/engine/flow/sums.hpp>
#include <zerocore/engine/state/scans.hpp>
#include <zerocore/step_result.hpp>

namespace zerocore::detail {

/// What ranks tell each other about a step's gradient. Finiteness has flags of its own.
struct GradientTotals {
  double partial_norm = 0;
  float largest = 0;  ///< Still scaled.
  float excess = 0;   ///< The largest ratio of a gradient to its rule's `largest_gradient`, before clipping.
  bool non_finite = false;
  bool has_nan = false;
  bool discarded = false;
  bool in_halves = false;  ///< A rank has called prepare_step, and so may yet veto.
  bool disk_failed = false;
  std::array<bool, 3> unused{};  ///< So that no byte which is sent is padding.
};

/// Turns the statistics of the completed sums into what a step decides by, and reports.
class GradientSummary {
 public:
  static constexpr Awaiting awaiting{"report on its gradients"};

  GradientSummary(Context& context, Shards& shards, Windows& windows, const Sums& sums, const StepState& step,
                  const Progress& progress)
      : context_(context), shards_(shards), windows_(windows), sums_(sums), step_(step), progress_(progress) {}

  /// This rank's. `unscale` is what the sums are to be multiplied by, before clipping.
  GradientTotals tally(std::span<const std::size_t> chunks, double unscale) {
    GradientTotals own;
    limits_.resize(context_.policies.update->group_count());
    for (std::size_t group = 0; group < limits_.size(); ++group)
      limits_[group] = context_.policies.arithmetic->rule_of_group(group).largest_gradient(group);
    for_each_piece(chunks, unscale, [&](const Shard&, const Piece& piece, const GradientStats& stats, double factor) {
      if (overflows(stats, factor)) {
        own.non_finite = true;
        own.has_nan |= stats.has_nan();
        return;
      }
      own.largest = std::max(own.largest, static_cast<float>(largest(stats)));
      own.excess = std::max(own.excess, excess(piece, stats, factor));
      const double term = context_.policies.norm->measure({piece.param, piece.size, stats.squares * factor * factor,
                                                           stats.magnitudes * factor, largest(stats) * factor});
      own.partial_norm = context_.policies.norm->combine(own.partial_norm, term);
    });
    return own;
  }

  /// In rank order, so that all ranks get the same bits.
  [[nodiscard]] GradientTotals merge(std::span<const GradientTotals> tallies) const {
    GradientTotals total;
    for (const GradientTotals& tally : tallies) {
      total.partial_norm = context_.policies.norm->combine(total.partial_norm, tally.partial_norm);
      total.largest = std::max(total.largest, tally.largest);
      total.excess = std::max(total.excess, tally.excess);
      for (const auto flag : {&GradientTotals::non_finite, &GradientTotals::has_nan, &GradientTotals::discarded,
                              &GradientTotals::in_halves, &GradientTotals::disk_failed})
        total.*flag |= tally.*flag;
    }
    return total;
  }

  /// On all ranks. With `clip`, also those that are still past their rule's limit when multiplied by it.
  ZEROCORE_DETAIL_RARE std::vector<ParamId> list_non_finite(std::span<const std::size_t> chunks, double unscale,
                                                            double clip = 0) {
    BitSet bad(context_.manifest.parameter_count());
    for_each_piece(chunks, unscale, [&](const Shard&, const Piece& piece, const GradientStats& stats, double factor) {
      if (overflows(stats, factor) || excess(piece, stats, factor) * clip > 1) bad.insert(piece.param.index());
    });
    context_.peers.unite(bad, awaiting);
    return bad.list<ParamId>();
  }

  ZEROCORE_DETAIL_RARE std::vector<ParamDiagnosis> diagnose(std::span<const std::size_t> chunks, double unscale,
                                                            bool with_zeros) {
    std::vector<ParamDiagnosis> params(context_.manifest.parameter_count());
    for_each_piece(
        chunks, unscale, [&](const Shard& shard, const Piece& piece, const GradientStats& stats, double factor) {
          params[piece.param.index()] = {
              stats.squares * factor * factor,
              with_zeros ? count_zeros(context_, windows_, shard, piece, sums_.type_of(shard.index)) : 0, piece.size};
        });
    const auto add = [](const ParamDiagnosis& a, const ParamDiagnosis& b) {
      return ParamDiagnosis{a.squares + b.squares, a.zeros + b.zeros, a.elements + b.elements};
    };
    return context_.peers.all_reduce<ParamDiagnosis>(params, add, awaiting);
  }

 private:
  /// A denormal can only be one that was copied, not summed. The update takes it as zero.
  static double largest(const GradientStats& stats) {
    const bool counts = stats.finite() && (stats.largest_bits & float_infinity) != 0;
    return counts ? static_cast<double>(bit_cast<float>(stats.largest_bits)) : 0;
  }

  [[nodiscard]] float excess(const Piece& piece, const GradientStats& stats, double factor) const {
    return static_cast<float>(
        std::min(largest(stats) * factor / limits_[to_size(context_.manifest.spec(piece.param).group)], 0x1p127));
  }

  static bool overflows(const GradientStats& stats, double factor) {
    return !stats.finite() || largest(stats) * factor > static_cast<double>(std::numeric_limits<float>::max());
  }

  /// Before the step's exchange, one knows that another has given a gradient only by its values. Where no other rank
  /// adds to the sum, statistics are kept only of what this one has given.
  template <class Visit>
  void for_each_piece(std::span<const std::size_t> chunks, double unscale, const Visit& visit) {
    for (const std::size_t chunk : chunks) {
      const Shard& shard = shards_[chunk];
      for (const Piece& piece : shard.measured) {
        const std::size_t param = piece.param.index();
        const GradientStats stats =
            !shard.chunk.alone() || step_.given.contains(param) ? *sums_.stats(piece.param) : GradientStats{};
        if (step_.present.contains(param) || (stats.largest_bits != 0 && !progress_.frozen.contains(param)))
          visit(shard, piece, stats, unscale * shard.chunk.mean_factor);
      }
    }
  }

  Context& context_;
  Shards& shards_;
  Windows& windows_;
  const Sums& sums_;
  const StepState& step_;
  const Progress& progress_;
  std::vector<double> limits_;  ///< For each group.
};

}  // namespace zerocore::detail
