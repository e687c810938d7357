#pragma once

#include <algorithm>

#include <zerocore/norm/norm_reducer.hpp>

namespace zerocore {

/// The largest magnitude of any gradient element.
struct MaxNorm {
  [[nodiscard]] static double measure(const GradientPiece& piece) { return piece.largest_magnitude; }
  [[nodiscard]] static double combine(double a, double b) { return std::max(a, b); }
  [[nodiscard]] static double finish(double total) { return total; }
};

static_assert(NormReducer<MaxNorm>);

}  // namespace zerocore
