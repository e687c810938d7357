#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include <zerocore/engine/flow/sums.hpp>
#include <zerocore/engine/state/windows.hpp>
#include <zerocore/engine/step/step_result.hpp>

namespace zerocore::detail {

/// What ranks tell each other about a step's gradient. Finiteness has flags of its own.
struct Tally {
  double partial_norm = 0;
  double largest = 0;  ///< Still scaled.
  std::uint32_t non_finite = 0;
  std::uint16_t has_nan = 0;
  std::uint16_t discarded = 0;
};

/// Turns the statistics of the completed sums into what a step decides by, and reports.
class Survey {
 public:
  Survey(Context& context, Shards& shards, Windows& windows, const Sums& sums, const StepState& step)
      : context_(context), shards_(shards), windows_(windows), sums_(sums), step_(step) {}

  /// Over the data-parallel ranks. `unscale` is what the sums are to be multiplied by, before clipping.
  Tally tally(std::span<const std::size_t> chunks, double unscale, std::vector<ParamId>& non_finite) {
    Tally own;
    BitSet bad(context_.manifest.parameter_count());
    for_each_piece(chunks, [&](const Shard&, const Piece& piece, const GradientStats& stats) {
      // A denormal can only be one that was copied, not summed. The update takes it as zero.
      const bool counts = stats.finite() && (stats.largest_bits & float_infinity) != 0;
      const double largest = counts ? static_cast<double>(bit_cast<float>(stats.largest_bits)) : 0;
      if (!stats.finite() || largest * unscale > static_cast<double>(std::numeric_limits<float>::max())) {
        bad.insert(piece.param.index());
        own.non_finite = 1;
        if (stats.has_nan()) own.has_nan = 1;
        return;
      }
      own.largest = std::max(own.largest, largest);
      const double part = context_.policies.norm->measure(
          {piece.param, piece.size, stats.squares * unscale * unscale, stats.magnitudes * unscale, largest * unscale});
      own.partial_norm = context_.policies.norm->combine(own.partial_norm, part);
    });
    const Tally total = merge(context_.peers, own);
    if (total.non_finite != 0) {
      context_.peers.unite(bad, awaiting);
      non_finite = bad.list<ParamId>();
    }
    return total;
  }

  /// In rank order, so that all ranks get the same bits.
  Tally merge(Peers& peers, const Tally& own) const {
    Tally total;
    for (const Tally& tally : peers.all_gather_one(own, awaiting)) {
      total.partial_norm = context_.policies.norm->combine(total.partial_norm, tally.partial_norm);
      total.largest = std::max(total.largest, tally.largest);
      total.non_finite |= tally.non_finite;
      total.has_nan |= tally.has_nan;
      total.discarded |= tally.discarded;
    }
    return total;
  }

  ZEROCORE_DETAIL_RARE std::vector<ParamDiagnosis> diagnose(std::span<const std::size_t> chunks, double unscale) {
    std::vector<ParamDiagnosis> params(context_.manifest.parameter_count());
    for_each_piece(chunks, [&](const Shard& shard, const Piece& piece, const GradientStats& stats) {
      params[piece.param.index()] = {stats.squares * unscale * unscale, count_zeros(shard, piece), piece.size};
    });
    const auto add = [](const ParamDiagnosis& a, const ParamDiagnosis& b) {
      return ParamDiagnosis{a.squares + b.squares, a.zeros + b.zeros, a.elements + b.elements};
    };
    return context_.peers.all_reduce<ParamDiagnosis>(params, add, awaiting);
  }

 private:
  static constexpr Awaiting awaiting{"report on its gradients"};

  template <class Visit>
  void for_each_piece(std::span<const std::size_t> chunks, const Visit& visit) {
    for (const std::size_t chunk : chunks) {
      for (const Piece& piece : shards_[chunk].measured) {
        if (step_.present.contains(piece.param.index())) visit(shards_[chunk], piece, *sums_.stats(piece.param));
      }
    }
  }

  /// As the update sees them: denormal floats, and so denormal bf16 values, are zeros.
  std::int64_t count_zeros(const Shard& shard, const Piece& piece) {
    std::int64_t zeros = 0;
    windows_.read_sum(shard, sums_.type_of(shard.index), piece.in_shard, piece.size,
                      [&](std::int64_t, std::span<const float> values) {
                        for (const float value : values)
                          zeros += (bit_cast<std::uint32_t>(value) & float_infinity) == 0 ? 1 : 0;
                      });
    return zeros;
  }

  Context& context_;
  Shards& shards_;
  Windows& windows_;
  const Sums& sums_;
  const StepState& step_;
};

}  // namespace zerocore::detail
