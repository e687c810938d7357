#pragma once

#include <concepts>
#include <cstdint>

#include <zerocore/numeric/scalars.hpp>

namespace zerocore {

/// IEEE binary16, for storage only. Conversion from float rounds to nearest, with ties to even.
class f16 {
 public:
  f16() = default;
  ZEROCORE_KERNEL explicit f16(float value) : bits_(narrow(value)) {}

  ZEROCORE_KERNEL explicit operator float() const {
    const std::uint32_t sign = (bits_ & 0x8000U) << 16;
    const std::uint32_t magnitude = bits_ & 0x7fffU;
    if (magnitude >= 0x7c00) return detail::bit_cast<float>(sign | detail::float_infinity | magnitude << 13);
    if (magnitude >= 0x0400) return detail::bit_cast<float>(sign | ((magnitude << 13) + rebias));
    return detail::bit_cast<float>(sign | detail::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
  }

  [[nodiscard]] ZEROCORE_KERNEL std::uint16_t bits() const { return bits_; }
  ZEROCORE_KERNEL static f16 from_bits(std::uint16_t bits) {
    f16 value;
    value.bits_ = bits;
    return value;
  }

 private:
  static constexpr std::uint32_t rebias = (127 - 15) << 23;

  ZEROCORE_KERNEL static std::uint32_t shift_rounding(std::uint32_t bits, std::uint32_t places) {
    return (bits + (1U << (places - 1)) - 1 + (bits >> places & 1)) >> places;
  }

  ZEROCORE_KERNEL static std::uint16_t narrow(float value) {
    const auto bits = detail::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & ~detail::float_sign;
    const std::uint32_t exponent = magnitude >> 23;
    std::uint32_t result = 0;
    if (magnitude > detail::float_infinity) {
      result = 0x7e00 | (magnitude >> 13 & 0x3ff);
    } else if (exponent >= 127 + 16) {
      result = 0x7c00;
    } else if (exponent >= 127 - 14) {
      result = shift_rounding(magnitude - rebias, 13);
    } else if (exponent >= 127 - 25) {
      result = shift_rounding((magnitude & 0x7fffff) | 0x800000, 126 - exponent);
    }
    return static_cast<std::uint16_t>((bits >> 16 & 0x8000) | result);
  }

  std::uint16_t bits_;
};

/// The upper half of a float, for storage only. Conversion from float rounds to nearest, with ties to even.
class bf16 {
 public:
  bf16() = default;
  ZEROCORE_KERNEL explicit bf16(float value) : bits_(narrow(value)) {}

  ZEROCORE_KERNEL explicit operator float() const { return detail::bit_cast<float>(std::uint32_t{bits_} << 16); }

  [[nodiscard]] ZEROCORE_KERNEL std::uint16_t bits() const { return bits_; }
  ZEROCORE_KERNEL static bf16 from_bits(std::uint16_t bits) {
    bf16 value;
    value.bits_ = bits;
    return value;
  }

 private:
  ZEROCORE_KERNEL static std::uint16_t narrow(float value) {
    const auto bits = detail::bit_cast<std::uint32_t>(value);
    if ((bits & ~detail::float_sign) > detail::float_infinity) return 0x7fc0;
    return static_cast<std::uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }

  std::uint16_t bits_;
};

/// A type that weights and gradients can have.
template <class T>
concept Number = std::same_as<T, bf16> || std::same_as<T, f16> || std::same_as<T, float>;

namespace detail {

/// A Number, named at run time.
enum class DataType { bf16, f16, f32 };

template <Number T>
inline constexpr DataType data_type = std::same_as<T, bf16>  ? DataType::bf16
                                      : std::same_as<T, f16> ? DataType::f16
                                                             : DataType::f32;

constexpr std::int64_t bytes_of(DataType type) { return type == DataType::f32 ? 4 : 2; }

constexpr const char* name_of(DataType type) {
  return type == DataType::bf16 ? "bf16" : type == DataType::f16 ? "f16" : "float";
}

/// What `value` becomes when it is stored as `type`.
inline float rounded_to(DataType type, float value) {
  return type == DataType::bf16 ? float(bf16(value)) : type == DataType::f16 ? float(f16(value)) : value;
}

}  // namespace detail
}  // namespace zerocore
