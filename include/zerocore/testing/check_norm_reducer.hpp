#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <span>
#include <vector>

#include <zerocore/norm/norm_reducer.hpp>
#include <zerocore/testing/non_conforming.hpp>

namespace zerocore::testing {

/// The norm must not depend on how parameters are cut into pieces, nor on the order in which ranks are combined. It
/// must be proportional to the gradient, or clipping would miss its limit. Parameters 0 to 3 are used.
template <NormReducer N>
void check_norm_reducer(const N& norm) {
  using detail::nearly_equal, detail::promise;
  constexpr std::size_t size = 96;
  const std::vector<float> gradient = detail::probe_values(4 * size, -8, 4);

  const auto norm_in = [&](std::size_t cut, std::size_t ranks, double factor) {
    std::vector<double> partials(ranks);
    for (std::size_t at = 0; at < gradient.size(); at += cut) {
      GradientPiece piece{ParamId(at / size), static_cast<std::int64_t>(cut)};
      for (const float element : std::span(gradient).subspan(at, cut)) {
        const double magnitude = std::abs(static_cast<double>(element)) * factor;
        piece.sum_of_squares += magnitude * magnitude;
        piece.sum_of_magnitudes += magnitude;
        piece.largest_magnitude = std::max(piece.largest_magnitude, magnitude);
      }
      double& partial = partials[at / cut * 5 % ranks];
      partial = norm.combine(partial, norm.measure(piece));
    }
    double total = 0;
    for (const double partial : partials) total = norm.combine(total, partial);
    return static_cast<double>(norm.finish(total));
  };

  const double whole = norm_in(size, 1, 1);
  promise(whole > 0, "the norm of a gradient that is not zero is ", whole);
  promise(norm_in(size, 1, 0) == 0 && norm.finish(0.0) == 0, "the norm of a zero gradient is not 0");
  for (const std::size_t ranks : {2U, 3U, 64U}) {
    promise(nearly_equal(norm_in(size, ranks, 1), whole), "the norm is ", whole, " on 1 rank but ",
            norm_in(size, ranks, 1), " on ", ranks,
            ": combine must be associative and commutative, with 0 as identity");
  }
  for (const std::size_t cut : {1U, 32U}) {
    promise(nearly_equal(norm_in(cut, 1, 1), whole), "the norm is ", whole, " over whole parameters but ",
            norm_in(cut, 1, 1), " over pieces of ", cut, " elements, so it would depend on the sharding");
  }
  for (const double factor : {3.0, 0x1p-100, 0x1p120}) {
    promise(nearly_equal(norm_in(size, 1, factor) / factor, whole), "multiplying the gradient by ", factor,
            " multiplies the norm by ", norm_in(size, 1, factor) / whole);
  }
}

}  // namespace zerocore::testing
