#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include <zerocore/numeric/host_loops.hpp>

#include "support/doctest.hpp"

namespace zc = zerocore;

TYPE_TO_STRING(zc::f16);
TYPE_TO_STRING(zc::bf16);

/// A 16-bit format, straight from its definition.
template <class T>
struct Definition {
  static constexpr int fraction_bits = std::same_as<T, zc::f16> ? 10 : 7;
  static constexpr int top_exponent = (1 << (15 - fraction_bits)) - 1;
  static constexpr std::uint16_t infinity = top_exponent << fraction_bits;

  /// Takes infinity for the power of two that it would be, as rounding does.
  static double magnitude(int bits) {
    const int exponent = (bits & 0x7fff) >> fraction_bits;
    const int fraction = bits & ((1 << fraction_bits) - 1);
    return std::ldexp(exponent == 0 ? fraction : fraction + (1 << fraction_bits),
                      std::max(exponent, 1) - top_exponent / 2 - fraction_bits);
  }

  static float value(int bits) {
    const float size = (bits & 0x7fff) > infinity    ? std::numeric_limits<float>::quiet_NaN()
                       : (bits & 0x7fff) == infinity ? std::numeric_limits<float>::infinity()
                                                     : static_cast<float>(magnitude(bits));
    return (bits & 0x8000) != 0 ? -size : size;
  }
};

inline bool same_bits(float a, float b) {
  return std::isnan(a) ? std::isnan(b) : std::bit_cast<std::uint32_t>(a) == std::bit_cast<std::uint32_t>(b);
}

/// Calls `test(HostLoops&)` for each instruction set that this machine has.
template <class Test>
void on_each_instruction_set(const Test& test, int threads = 1) {
  for (const zc::InstructionSet set : zc::available_instruction_sets()) {
    INFO(std::string(to_string(set)));
    zc::detail::HostLoops loops(set, threads);
    test(loops);
  }
}
