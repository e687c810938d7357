#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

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

ZEROCORE_DETAIL_EVERYWHERE constexpr std::size_t to_size(std::int64_t count) { return static_cast<std::size_t>(count); }

constexpr std::int64_t divide_up(std::int64_t count, std::int64_t divisor) { return (count + divisor - 1) / divisor; }

constexpr std::int64_t round_up(std::int64_t count, std::int64_t multiple) {
  return divide_up(count, multiple) * multiple;
}

}  // namespace zerocore::detail
