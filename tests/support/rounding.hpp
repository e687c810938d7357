// The storages that round, in double, as docs/policies/storage.md describes them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include <zerocore/numeric/kernel.hpp>
#include <zerocore/numeric/random_bits.hpp>

#include "support/description.hpp"

namespace harness {

/// The library's random numbers, in [0, 1), for each element of a parameter. They are an input, as its gradients are.
/// Draw 0 is the master's, and 1 + m is moment m's.
inline std::vector<double> chances(const Tensor& tensor, std::int64_t step, int draw) {
  using namespace zerocore::detail;
  const std::uint32_t counter = counter_of(parameter_key(0, tensor.name), step, 0);
  std::vector<double> all(tensor.size());
  std::uint32_t words[ProbeLanes::size] = {};
  std::int64_t next = 0;
  for (int part = 0; part < tensor.parts; ++part) {
    for (const std::size_t position : tensor.positions(part)) {
      if (next % ProbeLanes::size == 0) RandomBits<ProbeLanes::Bits>(counter, next).draw(draw).store(words);
      all[position] = words[next++ % ProbeLanes::size] * 0x1p-32;
    }
  }
  return all;
}

/// To this many binary digits: away from zero if `chance` and the dropped fraction add up to 1.
inline double round_by_chance(double value, int digits, double chance) {
  if (value == 0 || !std::isfinite(value)) return value;
  const double spacing = std::ldexp(1.0, std::ilogb(value) - digits + 1);
  return std::copysign(std::floor(std::abs(value) / spacing + chance) * spacing, value);
}

/// log2 and exp2, made linear between powers of two.
inline double linear_log2(double x) { return std::ilogb(x) + std::scalbn(x, -std::ilogb(x)) - 1; }
inline double linear_exp2(double y) { return std::ldexp(1 + y - std::floor(y), static_cast<int>(std::floor(y))); }

/// What CompactMoments keeps of a magnitude, in a block whose largest lies in [2^exponent, 2^(exponent + 1)).
inline double compact_magnitude(double magnitude, bool squared, int exponent, double chance) {
  if (magnitude <= 0) return 0;
  const int shift = (squared ? 31 : 27) - exponent;  // so that 2^(exponent + 1) would be code 256, or 128
  const double code =
      std::max(std::floor(linear_exp2((linear_log2(magnitude) + shift) / 4) + chance), squared ? 1.0 : 0);
  return code == 0 ? 0 : linear_exp2(4 * linear_log2(code) - shift);
}

/// Marks an element as `tied` if fp32's errors could give it another code.
inline void round_moments(Values& moments, bool squared, std::vector<bool>& tied, const Tensor& tensor,
                          const std::vector<double>& chance) {
  for (int part = 0; part < tensor.parts; ++part) {
    const Indices positions = tensor.positions(part);
    for (std::size_t first = 0; first < positions.size(); first += 32) {
      const std::span block = std::span(positions).subspan(first, std::min<std::size_t>(32, positions.size() - first));
      const auto exponent = [&](int direction) {
        double largest = 0x1p-126;
        for (const std::size_t i : block) {
          const double value = std::abs(moments[i]) * (1 + direction * (tied[i] ? 0.15 : 1e-5));
          largest = std::max(largest, round_by_chance(value, squared ? 6 : 5, chance[i]));
        }
        return std::ilogb(largest);
      };
      const int scale = exponent(0);
      const bool scale_is_tied = exponent(-1) != exponent(1);
      for (const std::size_t i : block) {
        const double magnitude = std::abs(moments[i]);
        const double error = squared ? 1e-5 * magnitude : std::ldexp(4e-6, scale);  // squares do not cancel
        const auto kept = [&](double value) { return compact_magnitude(value, squared, scale, chance[i]); };
        if (magnitude > 0 && (scale_is_tied || kept(magnitude - error) != kept(magnitude + error))) tied[i] = true;
        moments[i] = std::copysign(static_cast<float>(kept(magnitude)), moments[i]);
      }
    }
  }
}

}  // namespace harness
