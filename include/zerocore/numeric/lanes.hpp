#pragma once

#include <concepts>
#include <cstdint>

#include <zerocore/numeric/half.hpp>

// Runs a statement once for each register `r` of a value.
#define ZEROCORE_DETAIL_EACH ZEROCORE_DETAIL_UNROLL for (int r = 0; r < registers; ++r)

namespace zerocore::detail {

template <class Isa, int Size>
class Lanes;

template <class Isa>
concept IsGpu = Isa::is_gpu;

/// Kernels walk their arrays upwards. A processor's own prefetch does not get far enough ahead of a long chain of
/// arithmetic, so each load also asks for what lies some blocks on. That may be past the array's end, which is
/// harmless.
template <int Size, class T>
ZEROCORE_KERNEL void fetch_ahead([[maybe_unused]] const T* from) {
#if !defined(__CUDA_ARCH__)
  constexpr std::size_t distance = 1024, bytes = to_size(Size) * sizeof(T);
  ZEROCORE_DETAIL_UNROLL for (std::size_t line = 0; line < bytes; line += 64) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(from) + distance + line));
  }
#endif
}

/// `Size` unsigned 32-bit integers: the bits of a `Lanes`, or the result of comparing two (all ones, or zero).
template <class Isa, int Size>
class LaneBits {
 public:
  ZEROCORE_KERNEL LaneBits(std::uint32_t value) { ZEROCORE_DETAIL_EACH Isa::broadcast(words_[r], value); }
  // Not trivial, so that every target passes the type in memory wherever a call is left.
  ZEROCORE_KERNEL LaneBits(const LaneBits& other) { ZEROCORE_DETAIL_EACH words_[r] = other.words_[r]; }
  LaneBits& operator=(const LaneBits&) = default;

  /// Reads `Size` unsigned integers of 8, 16 or 32 bits.
  template <std::unsigned_integral T>
  ZEROCORE_KERNEL static LaneBits load(const T* from) {
    fetch_ahead<Size>(from);
    LaneBits bits;
    if constexpr (sizeof(T) == 4) {
      ZEROCORE_DETAIL_EACH Isa::read(bits.words_[r], from + r * stride);
    } else {
      ZEROCORE_DETAIL_EACH Isa::widen(bits.words_[r], from + r * stride);
    }
    return bits;
  }

  /// 0, 1, 2 and so on.
  ZEROCORE_KERNEL static LaneBits lane_numbers() {
    LaneBits bits;
    ZEROCORE_DETAIL_EACH Isa::count_from(bits.words_[r], static_cast<std::uint32_t>(r * Isa::width));
    return bits;
  }

  /// Each lane must fit in a `T`.
  template <std::unsigned_integral T>
  ZEROCORE_KERNEL void store(T* to) const {
    if constexpr (sizeof(T) == 4) {
      ZEROCORE_DETAIL_EACH Isa::write(to + r * stride, words_[r]);
    } else if constexpr (registers % 4 == 0 &&
                         requires { Isa::narrow(to, words_[0], words_[0], words_[0], words_[0]); }) {
      ZEROCORE_DETAIL_UNROLL for (int r = 0; r < registers; r += 4)
          Isa::narrow(to + r * stride, words_[r], words_[r + 1], words_[r + 2], words_[r + 3]);
    } else if constexpr (requires { Isa::narrow(to, words_[0], words_[0]); }) {
      static_assert(registers % 2 == 0);
      ZEROCORE_DETAIL_UNROLL for (int r = 0; r < registers; r += 2)
          Isa::narrow(to + r * stride, words_[r], words_[r + 1]);
    } else {
      ZEROCORE_DETAIL_EACH Isa::narrow(to + r * stride, words_[r]);
    }
  }

  ZEROCORE_KERNEL friend LaneBits operator+(LaneBits a, const LaneBits& b) {
    ZEROCORE_DETAIL_EACH a.words_[r] += b.words_[r];
    return a;
  }
  ZEROCORE_KERNEL friend LaneBits operator-(LaneBits a, const LaneBits& b) {
    ZEROCORE_DETAIL_EACH a.words_[r] -= b.words_[r];
    return a;
  }
  ZEROCORE_KERNEL friend LaneBits operator*(LaneBits a, const LaneBits& b) {
    ZEROCORE_DETAIL_EACH a.words_[r] *= b.words_[r];
    return a;
  }
  ZEROCORE_KERNEL friend LaneBits operator&(LaneBits a, const LaneBits& b) {
    ZEROCORE_DETAIL_EACH a.words_[r] &= b.words_[r];
    return a;
  }
  ZEROCORE_KERNEL friend LaneBits operator|(LaneBits a, const LaneBits& b) {
    ZEROCORE_DETAIL_EACH a.words_[r] |= b.words_[r];
    return a;
  }
  ZEROCORE_KERNEL friend LaneBits operator^(LaneBits a, const LaneBits& b) {
    ZEROCORE_DETAIL_EACH a.words_[r] ^= b.words_[r];
    return a;
  }
  ZEROCORE_KERNEL friend LaneBits operator~(const LaneBits& a) { return a ^ 0xffffffffU; }
  ZEROCORE_KERNEL friend LaneBits operator<<(LaneBits a, int places) {
    ZEROCORE_DETAIL_EACH a.words_[r] <<= places;
    return a;
  }
  ZEROCORE_KERNEL friend LaneBits operator>>(LaneBits a, int places) {
    ZEROCORE_DETAIL_EACH a.words_[r] >>= places;
    return a;
  }

  ZEROCORE_KERNEL friend LaneBits max(LaneBits a, const LaneBits& b) {
    ZEROCORE_DETAIL_EACH Isa::max(a.words_[r], b.words_[r]);
    return a;
  }
  ZEROCORE_KERNEL friend LaneBits min(LaneBits a, const LaneBits& b) {
    ZEROCORE_DETAIL_EACH Isa::min(a.words_[r], b.words_[r]);
    return a;
  }

  /// The largest lane.
  ZEROCORE_KERNEL friend std::uint32_t largest(const LaneBits& bits) {
    LaneBits folded = bits;
    ZEROCORE_DETAIL_UNROLL for (int r = 1; r < registers; ++r) Isa::max(folded.words_[0], bits.words_[r]);
    return Isa::largest(folded.words_[0]);
  }

 private:
  friend Lanes<Isa, Size>;
  using Word = typename Isa::Word;
  static constexpr int registers = Size / Isa::width;
  static constexpr std::int64_t stride = Isa::width;

  LaneBits() = default;

  alignas(sizeof(Word)) Word words_[to_size(registers)];
};

/// The value type of every kernel: `Size` floats, in as many registers as that takes. Each operation is one IEEE
/// operation in each lane, never fused, with denormals taken as zero, so all processors give the same bits.
template <class Isa, int Size>
class Lanes {
 public:
  using Bits = LaneBits<Isa, Size>;
  static constexpr int size = Size;
  /// On a GPU, every load and store must be aligned to its size, up to 16 bytes.
  static constexpr bool on_gpu = IsGpu<Isa>;

  Lanes() = default;
  ZEROCORE_KERNEL Lanes(float value) : Lanes(from_bits(bit_cast<std::uint32_t>(value))) {}
  ZEROCORE_KERNEL Lanes(const Lanes& other) { ZEROCORE_DETAIL_EACH floats_[r] = other.floats_[r]; }
  Lanes& operator=(const Lanes&) = default;

  ZEROCORE_KERNEL static Lanes from_bits(const Bits& bits) {
    Lanes value;
    ZEROCORE_DETAIL_EACH memcpy(&value.floats_[r], &bits.words_[r], sizeof(Float));
    return value;
  }
  [[nodiscard]] ZEROCORE_KERNEL Bits bits() const {
    Bits result;
    ZEROCORE_DETAIL_EACH memcpy(&result.words_[r], &floats_[r], sizeof(Float));
    return result;
  }

  /// Reads `size` values of float, f16, bf16 or std::uint8_t.
  template <class T>
  ZEROCORE_KERNEL static Lanes load(const T* from) {
    Lanes value;
    if constexpr (std::same_as<T, float>) {
      fetch_ahead<Size>(from);
      ZEROCORE_DETAIL_EACH Isa::read(value.floats_[r], from + r * stride);
    } else if constexpr (requires(Float & to) { Isa::widen(to, from); }) {
      fetch_ahead<Size>(from);
      ZEROCORE_DETAIL_EACH Isa::widen(value.floats_[r], from + r * stride);
    } else if constexpr (std::same_as<T, bf16>) {
      value = from_bits(Bits::load(reinterpret_cast<const std::uint16_t*>(from)) << 16);
    } else {
      static_assert(std::same_as<T, std::uint8_t>, "A value loads from float, f16, bf16 or std::uint8_t.");
      value = from_bits(Bits::load(from) | Lanes(integer_ulp).bits()) - integer_ulp;
    }
    return value;
  }

  /// Reads at most `count` values that are `step` apart, at any alignment, and fills up with zeros. It assigns each
  /// lane in place, since nvcc would keep an array of them in local memory.
  template <class T>
  ZEROCORE_KERNEL static Lanes load_singly(const T* from, std::int64_t count, std::int64_t step = 1) requires on_gpu {
    Lanes value;
    ZEROCORE_DETAIL_UNROLL for (int i = 0; i < Size; ++i) {
      value.floats_[i / Isa::width].lane[i % Isa::width] = i < count ? static_cast<float>(from[i * step]) : 0;
    }
    return value;
  }

  /// Rounds to nearest, with ties to even. For std::uint8_t, each lane must lie in [0, 255].
  template <class T>
  ZEROCORE_KERNEL void store(T* to) const {
    if constexpr (std::same_as<T, float>) {
      ZEROCORE_DETAIL_EACH Isa::write(to + r * stride, floats_[r]);
    } else if constexpr (std::same_as<T, f16>) {
      ZEROCORE_DETAIL_EACH Isa::narrow(to + r * stride, floats_[r]);
    } else if constexpr (std::same_as<T, bf16>) {
      const Bits exact = with_plain_nan(*this).bits();
      ((exact + 0x7fffU + (exact >> 16 & 1U)) >> 16).store(reinterpret_cast<std::uint16_t*>(to));
    } else {
      static_assert(std::same_as<T, std::uint8_t>, "A value stores to float, f16, bf16 or std::uint8_t.");
      ((*this + integer_ulp).bits() & 0xffU).store(to);
    }
  }

  ZEROCORE_KERNEL friend Lanes operator+(Lanes a, const Lanes& b) {
    ZEROCORE_DETAIL_EACH Isa::add(a.floats_[r], b.floats_[r]);
    return a;
  }
  ZEROCORE_KERNEL friend Lanes operator-(Lanes a, const Lanes& b) {
    ZEROCORE_DETAIL_EACH Isa::subtract(a.floats_[r], b.floats_[r]);
    return a;
  }
  ZEROCORE_KERNEL friend Lanes operator*(Lanes a, const Lanes& b) {
    ZEROCORE_DETAIL_EACH Isa::multiply(a.floats_[r], b.floats_[r]);
    return a;
  }
  ZEROCORE_KERNEL friend Lanes operator/(Lanes a, const Lanes& b) {
    ZEROCORE_DETAIL_EACH Isa::divide(a.floats_[r], b.floats_[r]);
    return a;
  }
  ZEROCORE_KERNEL Lanes& operator+=(const Lanes& other) { return *this = *this + other; }
  ZEROCORE_KERNEL Lanes& operator-=(const Lanes& other) { return *this = *this - other; }
  ZEROCORE_KERNEL Lanes& operator*=(const Lanes& other) { return *this = *this * other; }
  ZEROCORE_KERNEL Lanes& operator/=(const Lanes& other) { return *this = *this / other; }
  ZEROCORE_KERNEL friend Lanes sqrt(Lanes a) {
    ZEROCORE_DETAIL_EACH Isa::sqrt(a.floats_[r]);
    return a;
  }
  ZEROCORE_KERNEL friend Lanes operator-(const Lanes& a) { return from_bits(a.bits() ^ float_sign); }
  ZEROCORE_KERNEL friend Lanes abs(const Lanes& a) { return from_bits(a.bits() & ~float_sign); }
  ZEROCORE_KERNEL friend Lanes copysign(const Lanes& magnitude, const Lanes& sign) {
    return select(Bits(float_sign), sign, magnitude);
  }

  ZEROCORE_KERNEL Bits operator<(const Lanes& other) const {
    Bits mask;
    ZEROCORE_DETAIL_EACH Isa::less(mask.words_[r], floats_[r], other.floats_[r]);
    return mask;
  }
  ZEROCORE_KERNEL Bits operator>(const Lanes& other) const { return other < *this; }
  ZEROCORE_KERNEL Bits operator==(const Lanes& other) const {
    Bits mask;
    ZEROCORE_DETAIL_EACH Isa::equal(mask.words_[r], floats_[r], other.floats_[r]);
    return mask;
  }

  ZEROCORE_KERNEL friend Lanes select(const Bits& mask, const Lanes& if_set, const Lanes& otherwise) {
    return from_bits((mask & if_set.bits()) | (~mask & otherwise.bits()));
  }
  /// As with std::min and std::max, the result is `a` where either is NaN.
  ZEROCORE_KERNEL friend Lanes min(const Lanes& a, const Lanes& b) { return select(b < a, b, a); }
  ZEROCORE_KERNEL friend Lanes max(const Lanes& a, const Lanes& b) { return select(a < b, b, a); }

  /// The largest magnitude of any lane; NaN if any lane is.
  ZEROCORE_KERNEL friend float largest_magnitude(const Lanes& a) { return bit_cast<float>(largest(abs(a).bits())); }

  /// Replaces every NaN by one whose low bits are clear, so that rounding by integer addition cannot carry out of it.
  ZEROCORE_KERNEL friend Lanes with_plain_nan(const Lanes& a) {
    const Lanes plain = from_bits(0x7fc00000U);
    if constexpr (requires(Float & value) { Isa::replace_nan(value, value); }) {
      Lanes result = a;
      ZEROCORE_DETAIL_EACH Isa::replace_nan(result.floats_[r], plain.floats_[r]);
      return result;
    } else {
      return select(a.operator==(a), a, plain);
    }
  }

  /// Whether a lane is infinite or NaN. Only then does adding one to its exponent carry into the top bit.
  [[nodiscard]] ZEROCORE_KERNEL bool any_non_finite() const {
    if constexpr (on_gpu) {
      static_assert(registers == 1);
      return Isa::any_non_finite(floats_[0]);
    } else {
      Bits carried = (bits() & float_infinity) + (1U << 23);
      ZEROCORE_DETAIL_EACH carried.words_[0] |= carried.words_[r];
      return Isa::any_top_bit(carried.words_[0]);
    }
  }

  /// Zero in all lanes but the first `count`.
  [[nodiscard]] ZEROCORE_KERNEL Lanes first(int count) const {
    if constexpr (on_gpu) {
      Lanes kept = *this;
      ZEROCORE_DETAIL_EACH Isa::keep_first(kept.floats_[r], count - r * Isa::width);
      return kept;
    } else {
      alignas(16) std::uint32_t mask[to_size(Size)];
      for (int lane = 0; lane < Size; ++lane) mask[lane] = lane < count ? 0xffffffffU : 0;
      return from_bits(bits() & Bits::load(mask));
    }
  }

  /// The sum of the lanes, in fp32.
  [[nodiscard]] ZEROCORE_KERNEL float sum() const requires on_gpu {
    static_assert(registers == 1);
    return Isa::sum(floats_[0]);
  }

 private:
  using Float = typename Isa::Float;
  static constexpr int registers = Size / Isa::width;
  static constexpr std::int64_t stride = Isa::width;
  /// From here up, consecutive floats are consecutive integers.
  static constexpr float integer_ulp = 0x1p23F;

  alignas(sizeof(Float)) Float floats_[to_size(registers)];
};

}  // namespace zerocore::detail

#undef ZEROCORE_DETAIL_EACH
