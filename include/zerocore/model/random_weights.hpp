// Random first values for a model's `initialize`. Each element depends only on the seed, its parameter and its index,
// so a model starts from the same weights on any number of ranks.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <span>

#include <zerocore/model/ids.hpp>
#include <zerocore/numeric/scalars.hpp>

namespace zerocore {
namespace detail {

/// Sets each element to `shape(u, v)`, of two independent numbers that are uniform in (0, 1).
template <class Shape>
void fill_random(ParamId param, std::int64_t offset, std::span<float> out, std::uint64_t seed, const Shape& shape) {
  constexpr std::uint64_t golden = 0x9e3779b97f4a7c15;
  const std::uint64_t stream = mix_bits(mix_bits(seed + golden) + param.index());
  const auto unit = [](std::uint64_t word) { return (static_cast<double>(word) + 0.5) * 0x1p-32; };
  for (float& value : out) {
    const std::uint64_t bits = mix_bits(stream + golden * static_cast<std::uint64_t>(offset++));
    value = static_cast<float>(shape(unit(bits >> 32), unit(bits & 0xffffffff)));
  }
}

}  // namespace detail

struct NormalWeights {
  double mean = 0;
  double stddev = 1;
  std::uint64_t seed = 0;  ///< The same on all ranks.
};

struct UniformWeights {
  double low = 0;
  double high = 1;
  std::uint64_t seed = 0;  ///< The same on all ranks.
};

/// Takes the arguments of `initialize`: `fill_normal(param, offset, out, {.stddev = 0.02})`.
inline void fill_normal(ParamId param, std::int64_t offset, std::span<float> out, const NormalWeights& weights = {}) {
  detail::fill_random(param, offset, out, weights.seed, [&](double u, double v) {  // Box and Muller's transform
    return weights.mean + weights.stddev * std::sqrt(-2 * std::log(u)) * std::cos(2 * std::numbers::pi * v);
  });
}

/// Likewise: `fill_uniform(param, offset, out, {.low = -0.1, .high = 0.1})`.
inline void fill_uniform(ParamId param, std::int64_t offset, std::span<float> out, const UniformWeights& weights = {}) {
  detail::fill_random(param, offset, out, weights.seed,
                      [&](double u, double) { return weights.low + (weights.high - weights.low) * u; });
}

}  // namespace zerocore
