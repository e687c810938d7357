#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <zerocore/engine/flow/sums.hpp>
#include <zerocore/engine/state/scans.hpp>
#include <zerocore/engine/step/gradient_totals.hpp>
#include <zerocore/step_result.hpp>

namespace zerocore::detail {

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
    limits_ = gradient_limits(context_.policies);
    for_each_piece(chunks, unscale,
                   [&](const Shard&, const MeasuredPiece& piece) { own.add(*context_.policies.norm, piece); });
    return own;
  }

  [[nodiscard]] GradientTotals merge(std::span<const GradientTotals> tallies) const {
    GradientTotals total;
    for (const GradientTotals& tally : tallies) total.merge(*context_.policies.norm, tally);
    return total;
  }

  /// On all ranks. With `clip`, also those that are still past their rule's limit when multiplied by it.
  ZEROCORE_DETAIL_RARE std::vector<ParamId> list_non_finite(std::span<const std::size_t> chunks, double unscale,
                                                            double clip = 0) {
    BitSet bad(context_.manifest.parameter_count());
    for_each_piece(chunks, unscale, [&](const Shard&, const MeasuredPiece& measured) {
      if (measured.overflows() || measured.excess() * clip > 1) bad.insert(measured.piece.param.index());
    });
    context_.peers.unite(bad, awaiting);
    return bad.list<ParamId>();
  }

  ZEROCORE_DETAIL_RARE std::vector<ParamDiagnosis> diagnose(std::span<const std::size_t> chunks, double unscale,
                                                            bool with_zeros) {
    std::vector<ParamDiagnosis> params(context_.manifest.parameter_count());
    for_each_piece(chunks, unscale, [&](const Shard& shard, const MeasuredPiece& measured) {
      const auto& [piece, stats, factor, limit] = measured;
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
  /// Before the step's exchange, one knows that another has given a gradient only by its values. Where no other rank
  /// adds to the sum, statistics are kept only of what this one has given.
  void for_each_piece(std::span<const std::size_t> chunks, double unscale,
                      FunctionRef<void(const Shard&, const MeasuredPiece&)> visit) {
    for (const std::size_t chunk : chunks) {
      const Shard& shard = shards_[chunk];
      for (const Piece& piece : shard.measured) {
        const std::size_t param = piece.param.index();
        const GradientStats stats =
            !shard.chunk.alone() || step_.given.contains(param) ? *sums_.stats(piece.param) : GradientStats{};
        if (step_.present.contains(param) || (stats.largest_bits != 0 && !progress_.frozen.contains(param)))
          visit(shard, {piece, stats, unscale * shard.chunk.mean_factor,
                        limits_[to_size(context_.manifest.spec(piece.param).group)]});
      }
    }
  }

  Context& context_;
  Shards& shards_;
  Windows& windows_;
  const Sums& sums_;
  const StepState& step_;
  const Progress& progress_;
  std::vector<double> limits_ = std::vector<double>(context_.policies.update->group_count(), 1);
};

}  // namespace zerocore::detail
