#pragma once

#include <cstdint>

#include <zerocore/numeric/half.hpp>

// An instruction set is a struct of the few operations that `Lanes` cannot write generically. Registers pass by
// reference only: a vector passed by value between functions of different targets changes the ABI.
//
// On x86, division and square root are written as instructions. Under -Ofast a compiler would use estimates of the
// reciprocal instead, which turn a zero into NaN.

namespace zerocore::detail {

/// The operations that the compiler's vector types spell the same way on every target.
struct VectorArithmetic {
  template <class Float>
  ZEROCORE_DETAIL_INLINE static void add(Float& a, const Float& b) {
    a += b;
  }
  template <class Float>
  ZEROCORE_DETAIL_INLINE static void subtract(Float& a, const Float& b) {
    a -= b;
  }
  template <class Register, class T>
  ZEROCORE_DETAIL_INLINE static void read(Register& to, const T* from) {
    memcpy(&to, from, sizeof(Register));
  }
  template <class T, class Register>
  ZEROCORE_DETAIL_INLINE static void write(T* to, const Register& from) {
    memcpy(static_cast<void*>(to), &from, sizeof(Register));
  }
};

/// Hides a product from the compiler, which would otherwise fuse it with a later sum and round once, not twice.
template <class Float>
ZEROCORE_DETAIL_INLINE void keep_unfused(Float& product) {
#if defined(__x86_64__)
  asm("" : "+x"(product));
#elif defined(__aarch64__)
  asm("" : "+w"(product));
#else
  asm("" : "+m"(product));
#endif
}

/// Four lanes, in whatever the compiler's baseline target offers.
struct Portable : VectorArithmetic {
  static constexpr int width = 4;
  using Float = float __attribute__((vector_size(16)));
  using Word = std::uint32_t __attribute__((vector_size(16)));

  // Each set has its own: g++ fills a register that is wider than the function's target one lane at a time.
  ZEROCORE_DETAIL_INLINE static void broadcast(Word& to, std::uint32_t value) { to = Word{} + value; }
  ZEROCORE_DETAIL_INLINE static void multiply(Float& a, const Float& b) {
    a *= b;
    keep_unfused(a);
  }
#if defined(__x86_64__) && defined(__AVX__)
  ZEROCORE_DETAIL_INLINE static void divide(Float& a, const Float& b) { asm("vdivps %1, %0, %0" : "+x"(a) : "x"(b)); }
  ZEROCORE_DETAIL_INLINE static void sqrt(Float& a) { asm("vsqrtps %0, %0" : "+x"(a)); }
#elif defined(__x86_64__)
  ZEROCORE_DETAIL_INLINE static void divide(Float& a, const Float& b) { asm("divps %1, %0" : "+x"(a) : "x"(b)); }
  ZEROCORE_DETAIL_INLINE static void sqrt(Float& a) { asm("sqrtps %0, %0" : "+x"(a)); }
#else
  ZEROCORE_DETAIL_INLINE static void divide(Float& a, const Float& b) { a /= b; }
  ZEROCORE_DETAIL_INLINE static void sqrt(Float& a) {
    for (int i = 0; i < width; ++i) a[i] = __builtin_sqrtf(a[i]);
  }
#endif
  ZEROCORE_DETAIL_INLINE static bool any_top_bit(const Word& a) { return (a[0] | a[1] | a[2] | a[3]) >> 31 != 0; }
  ZEROCORE_DETAIL_INLINE static void less(Word& mask, const Float& a, const Float& b) { mask = Word(a < b); }
  ZEROCORE_DETAIL_INLINE static void equal(Word& mask, const Float& a, const Float& b) { mask = Word(a == b); }
  ZEROCORE_DETAIL_INLINE static void max(Word& a, const Word& b) {
    const auto smaller = Word(a < b);
    a = (a & ~smaller) | (b & smaller);
  }
  ZEROCORE_DETAIL_INLINE static void min(Word& a, const Word& b) {
    const auto smaller = Word(a < b);
    a = (a & smaller) | (b & ~smaller);
  }
  ZEROCORE_DETAIL_INLINE static std::uint32_t largest(const Word& a) {
    const std::uint32_t low = a[0] > a[1] ? a[0] : a[1], high = a[2] > a[3] ? a[2] : a[3];
    return low > high ? low : high;
  }
  ZEROCORE_DETAIL_INLINE static void count_from(Word& to, std::uint32_t first) { to = Word{0, 1, 2, 3} + first; }

  template <class Narrow>
  ZEROCORE_DETAIL_INLINE static void widen(Word& to, const Narrow* from) {
    Narrow values[width];
    memcpy(values, from, sizeof(values));
    to = Word{values[0], values[1], values[2], values[3]};
  }
  template <class Narrow>
  ZEROCORE_DETAIL_INLINE static void narrow(Narrow* to, const Word& from) {
    const Narrow values[width] = {Narrow(from[0]), Narrow(from[1]), Narrow(from[2]), Narrow(from[3])};
    memcpy(to, values, sizeof(values));
  }
  // Not inlined: the scalar conversions are long, and would multiply the time that every kernel takes to compile.
  __attribute__((noinline)) static void widen(Float& to, const f16* from) {
    for (int i = 0; i < width; ++i) to[i] = float(from[i]);
  }
  __attribute__((noinline)) static void narrow(f16* to, const Float& from) {
    for (int i = 0; i < width; ++i) to[i] = f16(from[i]);
  }

  template <class Loop>
  __attribute__((noinline, flatten)) static void run(const Loop& loop) {
    loop.template operator()<Portable>();
  }
};

}  // namespace zerocore::detail
