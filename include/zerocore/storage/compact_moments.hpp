#pragma once

#include <cstdint>

#include <zerocore/storage/chunk_storage.hpp>

namespace zerocore {

/// Keeps each moment in one byte, under a power of two that takes one more byte for each block of 32. Updates round
/// stochastically, so a change far below one code still counts on average.
///
/// Shifting a float's bits right by two roughly takes its fourth root, and is linear between powers of two. So codes
/// are spaced as by that root, at the cost of a shift, and rounding a code without bias rounds its value without bias.
/// That holds from code 4 up: the gaps below it span several powers of two.
struct CompactMoments {
  using Element = std::uint8_t;
  using Scale = std::uint8_t;  ///< The biased exponent of the block's largest value.
  static constexpr int granule = 32;

  template <class V>
  ZEROCORE_KERNEL static V load(MomentBlock<V, Element, Scale> block) {
    const auto code = V::Bits::load(block.elements);
    // A code becomes the low bits of a float. A sign bit is set and subtracted, which takes no instruction of its own.
    const V offset = (0x1p23F + (block.squared ? 0.0F : 128.0F)) * unit(block.squared);
    const V root = V::from_bits(code | offset.bits()) - offset;
    const auto ratio = block.squared ? root.bits() << 2 : root.bits() << 2 | (code << 24 & detail::float_sign);
    return V::from_bits(ratio) * V::from_bits(std::uint32_t{*block.scale} << 23);
  }

  template <class V>
  ZEROCORE_KERNEL static void store(MomentBlock<V, Element, Scale> block, const V& values) {
    using Bits = typename V::Bits;
    const Bits fraction = block.random >> (32 - fraction_bits);
    // The scale is that of the largest value after its rounding, so storing what was loaded finds the same one. That
    // value keeps 4 bits of its 23, or 5 if it is a square. With no more than those and the fraction's, this sum and
    // the code's own round it alike.
    const int unused = block.squared ? 3 : 4;
    const Bits magnitude = min(values.bits() & (~detail::float_sign >> unused << unused), V(0x1.fp126F).bits());
    const std::uint32_t exponent = largest(magnitude + (fraction << unused)) >> 23;
    *block.scale = static_cast<Scale>(exponent);

    const V ratio = V::from_bits(magnitude) * V::from_bits((254 - exponent) << 23);  // below 2
    // Adding 256 units leaves the code in the top 8 bits of the mantissa, above its fraction.
    const V offset = 256 * unit(block.squared), root = V::from_bits(ratio.bits() >> 2) + offset;
    const Bits code = (root.bits() + fraction - offset.bits()) >> fraction_bits;
    // A rule may divide by a square's root, so one that is positive stays so.
    (block.squared ? min(max(code, 1U), magnitude) : code | (values.bits() >> 24 & 0x80U)).store(block.elements);
  }

 private:
  static constexpr int fraction_bits = 15;

  /// What one code is worth in the shifted bits of a value's ratio to the scale. A ratio of 2 would be code 128, or 256
  /// for a square.
  ZEROCORE_KERNEL static float unit(bool squared) { return squared ? 0x1p-103F : 0x1p-102F; }
};

template <>
inline constexpr bool splits_across_threads<CompactMoments> = true;
static_assert(MomentStorage<CompactMoments>);

}  // namespace zerocore
