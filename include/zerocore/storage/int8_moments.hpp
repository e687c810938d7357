#pragma once

#include <cstdint>

#include <zerocore/storage/chunk_storage.hpp>

namespace zerocore {

/// Keeps each moment in one byte, as a share of the largest in its block of 32. Codes are spaced by the square root of
/// that share, or for squares by the fourth root, so that small values keep some precision. Updates
/// round stochastically. CompactMoments is smaller and faster.
struct Int8Moments {
  using Element = std::uint8_t;
  using Scale = float;  // A narrower one could not follow a decay of 0.1% a step.
  static constexpr int granule = 32;

  template <class V>
  ZEROCORE_KERNEL static V load(MomentBlock<V, Element, Scale> block) {
    const V code = V::load(block.elements);
    return (block.squared ? fourth_power(code) : signed_square(code - 127.0F)) * *block.scale;
  }

  template <class V>
  ZEROCORE_KERNEL static void store(MomentBlock<V, Element, Scale> block, const V& values) {
    using Bits = typename V::Bits;
    const Bits magnitude = min(abs(values).bits(), V(0x1p125F).bits());  // whose reciprocal is no denormal
    const float scale = *block.scale = detail::bit_cast<float>(largest(magnitude));
    // A little too large, so that the largest value's share is exactly 1.
    const V reciprocal = V(1 + 0x1p-22F) / V::from_bits(max(V(scale).bits(), V(0x1p-126F).bits()));
    const V share = V::from_bits(min((V::from_bits(magnitude) * reciprocal).bits(), V(1.0F).bits()));
    const V chance = V::from_bits(block.random >> 9 | V(1.0F).bits()) - 1.0F;
    if (block.squared) {
      const Bits whole = whole_below(sqrt(sqrt(share)) * 255.0F);
      const V below = V::from_bits(whole) - 256.0F;
      const Bits code = round(whole, share, fourth_power(below), fourth_power(below + 1.0F), chance);
      max(code, min(magnitude, 1U)).store(block.elements);  // A rule may divide by its root, so it stays positive.
    } else {
      const Bits whole = whole_below(sqrt(share) * 127.0F);
      const V below = V::from_bits(whole) - 256.0F;
      const Bits code = round(whole, share, signed_square(below), signed_square(below + 1.0F), chance);
      const Bits negative = Bits(0U) - (values.bits() >> 31);
      ((code ^ negative) - negative + 127U).store(block.elements);
    }
  }

 private:
  // Both products round to exactly 1 for the last code, so a block's largest value comes back unchanged.
  template <class V>
  ZEROCORE_KERNEL static V fourth_power(const V& code) {
    const V root = code * (1.0F / 255), square = root * root;
    return square * square;
  }
  template <class V>
  ZEROCORE_KERNEL static V signed_square(const V& code) {
    const V root = code * (1.0F / 127);
    return root * abs(root);
  }

  /// Adding 256 leaves a code in the top 8 bits of the mantissa. No compiler flag can fold a mask away.
  template <class V>
  ZEROCORE_KERNEL static typename V::Bits whole_below(const V& code) {
    return (code + 256.0F).bits() & ~0x7fffU;
  }

  /// The code `below` stands for `low`, and the next for `high`. Takes the one that makes `share` their mean.
  template <class V>
  ZEROCORE_KERNEL static typename V::Bits round(const typename V::Bits& below, const V& share, const V& low,
                                                const V& high, const V& chance) {
    return (below >> 15 & 0xffU) + (((high - low) * chance - (share - low)).bits() >> 31);
  }
};

template <>
inline constexpr bool splits_across_threads<Int8Moments> = true;
static_assert(MomentStorage<Int8Moments>);

}  // namespace zerocore
