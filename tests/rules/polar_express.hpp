// Polar Express's coefficients, derived as its paper does: by the Remez exchange for an odd quintic.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <vector>

namespace rules {

using Quintic = std::array<double, 3>;

inline double value_of(const Quintic& p, double x) { return x * (p[0] + x * x * (p[1] + x * x * p[2])); }

/// The closest to 1 on [low, high]. Its error alternates in sign at both ends and at its two turning points.
inline Quintic best_quintic(double low, double high) {
  if (low / high > 1 - 1e-4) return {15 / (8 * high), -10 / (8 * std::pow(high, 3)), 3 / (8 * std::pow(high, 5))};
  std::array points{low, (3 * low + high) / 4, (low + 3 * high) / 4, high};
  Quintic p{};
  for (int round = 0; round < 30; ++round) {
    std::array<std::array<double, 5>, 4> rows{};
    for (std::size_t i = 0; i < 4; ++i)
      rows[i] = {points[i], std::pow(points[i], 3), std::pow(points[i], 5), i % 2 == 0 ? 1.0 : -1.0, 1};
    for (std::size_t pivot = 0; pivot < 4; ++pivot) {
      for (std::size_t i = 0; i < 4; ++i) {
        const double factor = i == pivot ? 0 : rows[i][pivot] / rows[pivot][pivot];
        for (std::size_t k = 0; k < 5; ++k) rows[i][k] -= factor * rows[pivot][k];
      }
    }
    for (std::size_t i = 0; i < 3; ++i) p[i] = rows[i][4] / rows[i][i];
    const double root = std::sqrt(9 * p[1] * p[1] - 20 * p[0] * p[2]);
    points[1] = std::sqrt((-3 * p[1] - root) / (10 * p[2]));
    points[2] = std::sqrt((-3 * p[1] + root) / (10 * p[2]));
  }
  return p;
}

/// With the paper's cushion, which keeps a large singular value from being sent near zero, and its safety factor.
inline std::vector<Quintic> polar_express(int steps) {
  std::vector<Quintic> all;
  for (double low = 1e-3, high = 1; std::ssize(all) < steps; high = 2 - low) {
    Quintic p = best_quintic(std::max(low, 0.02407327424182761 * high), high);
    const double centring = 2 / (value_of(p, low) + value_of(p, high));
    for (double& coefficient : p) coefficient *= centring;
    low = value_of(p, low);
    const double safety = all.size() < 7 ? 1.01 : 1;
    all.push_back({p[0] / safety, p[1] / std::pow(safety, 3), p[2] / std::pow(safety, 5)});
  }
  return all;
}

}  // namespace rules
