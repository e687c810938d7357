#pragma once

#include <concepts>
#include <cstdint>

#include <zerocore/model/ids.hpp>

namespace zerocore {

/// Some elements of one parameter's gradient, finite and unscaled. Each element is in one piece, on one rank.
struct GradientPiece {
  ParamId parameter{};
  std::int64_t size = 0;
  double sum_of_squares = 0;
  double sum_of_magnitudes = 0;
  double largest_magnitude = 0;
};

/// Turns the step's gradient into one number. `measure` gives a piece's partial result, `combine` joins two of those,
/// starting from 0, and `finish` turns the total into the norm. How a parameter is cut into pieces must not matter.
///
/// Optional member: `C& peers()` gives a second Communicator, to ranks that train other parts of the same model.
/// Partial results, overflows, vetoes and discards are then shared with them too.
template <class N>
concept NormReducer = requires(const N& norm, const GradientPiece& piece, double partial) {
  { norm.measure(piece) } -> std::convertible_to<double>;
  { norm.combine(partial, partial) } -> std::convertible_to<double>;
  { norm.finish(partial) } -> std::convertible_to<double>;
};

}  // namespace zerocore
