#pragma once

#include <cstdint>

#include <zerocore/storage/chunk_storage.hpp>

namespace zerocore {

/// Keeps each moment in one byte, under a power of two that takes one more byte for each block of 32. Updates round
/// stochastically, so a change far below one code still counts on average.
///
/// Shifting a float's bits right by one roughly takes its square root, and is linear between powers of two. So codes
/// are spaced as by a square root, or for squares a fourth root, at the cost of a shift, and rounding a code without
/// bias rounds its value without bias.
struct CompactMoments {
  using Element = std::uint8_t;
  using Scale = std::uint8_t;  ///< The biased exponent of the block's largest value.
  static constexpr int granule = 32;

  template <class V>
  ZEROCORE_KERNEL static V load(MomentBlock<V, Element, Scale> block) {
    const auto code = V::Bits::load(block.elements);
    const V scale = V::from_bits(std::uint32_t{*block.scale} << 23);
    if (block.squared) return V::from_bits(in_units<V>(code, fourth_root_unit).bits() << 2) * scale;
    const V root = in_units<V>(code & 0x7fU, square_root_unit);
    return V::from_bits(max(root.bits() << 1, (root * (1 / slope_at_zero)).bits()) |
                        (code << 24 & detail::float_sign)) *
           scale;
  }

  template <class V>
  ZEROCORE_KERNEL static void store(MomentBlock<V, Element, Scale> block, const V& values) {
    using Bits = typename V::Bits;
    const Bits fraction = block.random >> (32 - fraction_bits);
    // The scale is that of the largest value after its rounding, so storing what was loaded finds the same one. That
    // value keeps 5 bits of its 23. Without the last 3, this sum and the code's own round it alike.
    const Bits magnitude = min(values.bits() & 0x7ffffff8U, V(0x1.f8p126F).bits());
    const std::uint32_t exponent = largest(magnitude + (fraction << 3)) >> 23;
    *block.scale = static_cast<Scale>(exponent);
    const V share = V::from_bits(magnitude) * V::from_bits((254 - exponent) << 23);  // below 2
    if (block.squared) {
      const Bits code = round<V>(share.bits() >> 2, fourth_root_unit, fraction);
      max(code, min(magnitude, 1U)).store(block.elements);  // A rule may divide by its root, so it stays positive.
    } else {
      const Bits code = round<V>(min(share.bits() >> 1, (share * slope_at_zero).bits()), square_root_unit, fraction);
      (code | (values.bits() >> 24 & 0x80U)).store(block.elements);
    }
  }

 private:
  // What one code is worth in a share's shifted bits. A share of 2 would be code 128, or 256 for a square.
  static constexpr float square_root_unit = 0x1p-70F;
  static constexpr float fourth_root_unit = 0x1p-103F;
  /// Codes 0, 1 and 2 are evenly spaced instead, so that values reach zero without bias.
  static constexpr float slope_at_zero = 0x1p12F * square_root_unit;
  static constexpr int fraction_bits = 15;

  template <class V>
  ZEROCORE_KERNEL static V in_units(const typename V::Bits& code, float unit) {
    const V offset = 0x1p23F * unit;
    return V::from_bits(code | offset.bits()) - offset;
  }

  /// Adding 256 units leaves the code in the top 8 bits of the mantissa, above its fraction.
  template <class V>
  ZEROCORE_KERNEL static typename V::Bits round(const typename V::Bits& root, float unit,
                                                const typename V::Bits& fraction) {
    return ((V::from_bits(root) + 256 * unit).bits() + fraction) >> fraction_bits & 0xffU;
  }
};

template <>
inline constexpr bool splits_across_threads<CompactMoments> = true;
static_assert(MomentStorage<CompactMoments>);

}  // namespace zerocore
