#pragma once

#include <algorithm>
#include <cstdint>

namespace example {

/// The share of the peak learning rate for `step`, of 1 to `steps`. It rises over the first twentieth of the run,
/// and falls towards zero over the last three fifths.
inline double rate_factor(std::int64_t step, std::int64_t steps) {
  const double rising = static_cast<double>(step) / std::max(static_cast<double>(steps) / 20, 5.0);
  const double falling = static_cast<double>(steps - step + 1) / (0.6 * static_cast<double>(steps));
  return std::min({rising, 1.0, falling});
}

}  // namespace example
