#pragma once

#include <cmath>

#include <zerocore/norm/norm_reducer.hpp>

namespace zerocore {

/// The Euclidean norm of all gradients together.
struct L2Norm {
  [[nodiscard]] static double measure(const GradientPiece& piece) { return piece.sum_of_squares; }
  [[nodiscard]] static double combine(double a, double b) { return a + b; }
  [[nodiscard]] static double finish(double total) { return std::sqrt(total); }
};

static_assert(NormReducer<L2Norm>);

}  // namespace zerocore
