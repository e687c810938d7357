// Quantising for a transfer, and the reverse. See layout/packing.hpp for the format.
#pragma once

#include <cstddef>
#include <cstdint>

#include <zerocore/layout/packing.hpp>
#include <zerocore/numeric/kernel.hpp>
#include <zerocore/numeric/random_bits.hpp>

namespace zerocore::detail {

/// The values of a quantised array from `element` on, which is a multiple of their number.
template <class V>
ZEROCORE_KERNEL V unpacked(Packing packing, const void* array, std::int64_t element) {
  static_assert(Packing::block / 2 % V::size == 0);
  const auto* const bytes = in_global_memory(static_cast<const std::uint8_t*>(array));
  const int shift = packing.bits == 4 && (element & (Packing::block / 2)) != 0 ? 4 : 0;
  const auto stored = V::Bits::load(bytes + packing.code_of(element)) >> shift & ((1U << packing.bits) - 1);
  const V code = V::from_bits(stored | V(0x1p23F).bits()) - static_cast<float>((1 << 23) + packing.largest_code() + 1);
  return code *
         V::from_bits(std::uint32_t{*reinterpret_cast<const std::uint16_t*>(bytes + packing.scale_of(element))} << 16);
}

/// What to quantise, and where to.
struct PackJob {
  Packing packing;
  std::byte* packed;          ///< Indexed by Row::offset.
  const std::byte* values;    ///< Indexed by Row::source, as `less` is.
  const std::byte* less{};    ///< If there is one, the difference is quantised.
  bool stochastic = false;    ///< Otherwise it rounds to nearest.
  std::uint32_t counter = 0;  ///< For the random bits of the first packed element.
};

/// Each lane takes one element from each half of a block. A block that holds an infinity becomes infinities, and one
/// that holds a NaN becomes NaNs. Zeros stay zeros.
template <class T>
struct PackKernel {
  static constexpr int granule = Packing::block / 2;

  struct Row {
    std::int64_t size;  ///< In lanes.
    detail::Row elements;

    static Row of(const detail::Row& row) { return {divide_up(row.size, Packing::block) * granule, row}; }
  };

  PackJob job;

  template <class V>
  ZEROCORE_KERNEL void apply(const Row& row, std::int64_t at) const {
    const V low = load<V>(row.elements, 2 * at), high = load<V>(row.elements, 2 * at + granule);
    const std::uint32_t scale = scale_for(most_negative(-low, -high), most_negative(low, high));
    const std::int64_t element = row.elements.offset + 2 * at;
    auto* const bytes = in_global_memory(reinterpret_cast<std::uint8_t*>(job.packed));
    *reinterpret_cast<std::uint16_t*>(bytes + job.packing.scale_of(element)) = static_cast<std::uint16_t>(scale >> 16);

    const V inverse = V(1.0F) / V::from_bits(scale);
    const bool finite = (scale & ~float_sign) < float_infinity;
    const auto first = codes(low * inverse, element, finite), second = codes(high * inverse, element + granule, finite);
    std::uint8_t* const to = bytes + job.packing.code_of(element);
    if (job.packing.bits == 4) return (first | second << 4).store(to);
    first.store(to);
    second.store(to + granule);
  }

 private:
  template <class V>
  [[nodiscard]] ZEROCORE_KERNEL V load(const detail::Row& row, std::int64_t at) const {
    V value = V::load(in_global_memory(reinterpret_cast<const T*>(job.values)) + row.source + at);
    if (job.less != nullptr)
      value = value - V::load(in_global_memory(reinterpret_cast<const T*>(job.less)) + row.source + at);
    clear_padding(value, row.size - at);
    return value;
  }

  /// The bits of its magnitude, or 0. As integers, negative floats lie above all others, in the order of their
  /// magnitudes.
  template <class V>
  [[nodiscard]] ZEROCORE_KERNEL static std::uint32_t most_negative(const V& low, const V& high) {
    const std::uint32_t bits = largest(max(low.bits(), high.bits()));
    return bits >= float_sign ? bits - float_sign : 0;
  }

  /// The next bf16 above the step that covers these magnitudes on each side of zero, as the bits of a float. Its sign
  /// gives the longer side the one more code that negative numbers have, which at 4 bits spares a fifth of the error's
  /// variance. It is never denormal, which kernels would take for zero, and its largest multiple is finite.
  [[nodiscard]] ZEROCORE_KERNEL std::uint32_t scale_for(std::uint32_t above, std::uint32_t below) const {
    const std::uint32_t longer = above > below ? above : below, shorter = above > below ? below : above;
    if (longer >= float_infinity) return longer == float_infinity ? float_infinity : 0x7fc00000U;
    const bool wide = job.packing.bits == 8;
    const auto one = bit_cast<std::uint32_t>(bit_cast<float>(longer) * (wide ? 1.0F / 128 : 1.0F / 8));
    const auto other = bit_cast<std::uint32_t>(bit_cast<float>(shorter) * (wide ? 1.0F / 127 : 1.0F / 7));
    const std::uint32_t scale = ((one > other ? one : other) + 0x10000U) & 0xffff0000U;
    const std::uint32_t least = 0x00800000U, most = wide ? 0x7bff0000U : 0x7dff0000U;
    return (scale < least ? least : scale > most ? most : scale) | (above > below ? float_sign : 0);
  }

  /// Adding 256 leaves a code in the top 8 bits of the mantissa, above a fraction of 15 bits. Beside a scale that is
  /// not finite every code is positive, since 0 would turn an infinity into NaN.
  template <class V>
  [[nodiscard]] ZEROCORE_KERNEL typename V::Bits codes(const V& ratio, std::int64_t element, bool finite) const {
    using Bits = typename V::Bits;
    const int largest_code = job.packing.largest_code(), zero = 256 + largest_code + 1;
    const Bits lowest = V(static_cast<float>(finite ? 256 : zero + 1)).bits();
    const Bits highest = V(static_cast<float>(zero + largest_code)).bits();
    const Bits exact = min(max((ratio + static_cast<float>(zero)).bits(), lowest), highest);
    const Bits random = job.stochastic ? RandomBits<Bits>(job.counter, element).draw(0) : Bits(one_half);
    return (exact + (random >> 17)) >> 15 & 0xffU;
  }
};

/// Stores a quantised array's values, or adds them to those that are there.
template <class T>
struct UnpackKernel {
  using Row = detail::Row;
  static constexpr int granule = 1;

  Packing packing;
  const std::byte* packed;  ///< Indexed by Row::offset.
  T* values;                ///< Indexed by Row::source.
  bool keep;

  template <class V>
  ZEROCORE_KERNEL void apply(const Row& row, std::int64_t at) const {
    T* const to = in_global_memory(values) + row.source + at;
    const V value = unpacked<V>(packing, packed, row.offset + at);
    (keep ? V::load(to) + value : value).store(to);
  }
};

}  // namespace zerocore::detail
