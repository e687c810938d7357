#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include <zerocore/numeric/attributes.hpp>

namespace zerocore::detail {

/// std::bit_cast, which device code may not call.
template <class To, class From>
ZEROCORE_KERNEL To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

inline constexpr std::uint32_t float_sign = 0x80000000;
inline constexpr std::uint32_t float_infinity = 0x7f800000;

/// Looks at the bits, since -ffinite-math-only makes std::isfinite a constant.
inline bool is_finite(double value) { return (bit_cast<std::uint64_t>(value) >> 52 & 0x7ff) != 0x7ff; }

/// The index of the first value whose magnitude has at least these bits, or else the size.
inline std::size_t find_magnitude(std::span<const float> values, std::uint32_t least) {
  const auto is_bad = [&](std::size_t i) { return (bit_cast<std::uint32_t>(values[i]) & ~float_sign) >= least; };
  constexpr std::size_t together = 64;  // a loop of fixed length is vectorised at -O2
  std::size_t at = 0;
  for (; at + together <= values.size(); at += together) {
    unsigned bad = 0;
    for (std::size_t i = 0; i < together; ++i) bad |= is_bad(at + i) ? 1U : 0U;
    if (bad != 0) break;
  }
  while (at < values.size() && !is_bad(at)) ++at;
  return at;
}

/// The same, for a value that no weight may have. An untrainable parameter may be infinite, as a mask is.
inline std::size_t find_non_finite(std::span<const float> values, bool trainable = true) {
  return find_magnitude(values, float_infinity + (trainable ? 0 : 1));
}

ZEROCORE_DETAIL_EVERYWHERE constexpr std::size_t to_size(std::int64_t count) { return static_cast<std::size_t>(count); }

/// SplitMix64's output function (Steele, Lea and Flood, 2014).
constexpr std::uint64_t mix_bits(std::uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

constexpr std::int64_t divide_up(std::int64_t count, std::int64_t divisor) { return (count + divisor - 1) / divisor; }

constexpr std::int64_t round_up(std::int64_t count, std::int64_t multiple) {
  return divide_up(count, multiple) * multiple;
}

}  // namespace zerocore::detail
