#pragma once

#include <cmath>
#include <cstdint>
#include <random>
#include <vector>

#include <zerocore/errors.hpp>

namespace zerocore {
namespace testing {

/// A policy broke a promise of its concept. The message says which.
class NonConforming : public Error {
 public:
  using Error::Error;
};

}  // namespace testing

namespace detail {

template <class... Parts>
void promise(bool kept, const Parts&... otherwise) {
  if (!kept) throw testing::NonConforming(text(otherwise...));
}

inline bool nearly_equal(double a, double b) { return std::abs(a - b) <= 1e-9 * (std::abs(a) + std::abs(b)); }

/// Values of either sign, with magnitudes spread evenly from 2^low to 2^high. They are the same on every run.
inline std::vector<float> probe_values(std::size_t count, float low, float high, std::uint32_t seed = 1) {
  std::minstd_rand random(seed);
  std::uniform_real_distribution<float> exponent(low, high);
  std::vector<float> values(count);
  for (float& value : values) value = std::exp2(exponent(random)) * (random() % 2 == 0 ? 1.0F : -1.0F);
  return values;
}

}  // namespace detail
}  // namespace zerocore
