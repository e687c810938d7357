#pragma once

#include <cmath>
#include <functional>

#include <zerocore/model/fields.hpp>
#include <zerocore/norm/norm_reducer.hpp>

/// An L2 norm in which each parameter has a weight. With a small one for an embedding table, a spike from a rare token
/// no longer makes clipping shrink the whole model's step.
struct WeightedNorm {
  std::function<double(zerocore::ParamId)> weight_of;

  [[nodiscard]] double measure(const zerocore::GradientPiece& piece) const {
    const double weight = weight_of(piece.parameter);
    return weight * weight * piece.sum_of_squares;
  }
  [[nodiscard]] static double combine(double a, double b) { return a + b; }
  [[nodiscard]] static double finish(double total) { return std::sqrt(total); }

  /// Tells zerocore::save that nothing here changes as training goes on.
  static void fields(zerocore::Fields&) {}
};

static_assert(zerocore::NormReducer<WeightedNorm>);
