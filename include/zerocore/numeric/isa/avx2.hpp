#pragma once

#if defined(__x86_64__)

#include <immintrin.h>

#include <cstdint>

#include <zerocore/numeric/isa/portable.hpp>

#define ZEROCORE_DETAIL_AVX2 __attribute__((target("avx2,f16c")))

namespace zerocore::detail {

struct Avx2 : VectorArithmetic {
  static constexpr int width = 8;
  using Float = float __attribute__((vector_size(32)));
  using Word = std::uint32_t __attribute__((vector_size(32)));

  ZEROCORE_DETAIL_AVX2 static void broadcast(Word& to, std::uint32_t value) { to = Word{} + value; }
  ZEROCORE_DETAIL_AVX2 static void multiply(Float& a, const Float& b) {
    Float product = a * b;
    asm("" : "+x"(product));  // see keep_unfused
    a = product;
  }
  ZEROCORE_DETAIL_AVX2 static void divide(Float& a, const Float& b) { asm("vdivps %1, %0, %0" : "+x"(a) : "x"(b)); }
  ZEROCORE_DETAIL_AVX2 static void sqrt(Float& a) { asm("vsqrtps %0, %0" : "+x"(a)); }
  ZEROCORE_DETAIL_AVX2 static bool any_top_bit(const Word& a) { return _mm256_movemask_ps(__m256(a)) != 0; }
  ZEROCORE_DETAIL_AVX2 static void less(Word& mask, const Float& a, const Float& b) { mask = Word(a < b); }
  ZEROCORE_DETAIL_AVX2 static void equal(Word& mask, const Float& a, const Float& b) { mask = Word(a == b); }
  ZEROCORE_DETAIL_AVX2 static void max(Word& a, const Word& b) { a = Word(_mm256_max_epu32(__m256i(a), __m256i(b))); }
  ZEROCORE_DETAIL_AVX2 static void min(Word& a, const Word& b) { a = Word(_mm256_min_epu32(__m256i(a), __m256i(b))); }
  ZEROCORE_DETAIL_AVX2 static std::uint32_t largest(const Word& a) {
    __m128i most = _mm_max_epu32(_mm256_castsi256_si128(__m256i(a)), _mm256_extracti128_si256(__m256i(a), 1));
    most = _mm_max_epu32(most, _mm_shuffle_epi32(most, 0b01'00'11'10));
    return static_cast<std::uint32_t>(_mm_cvtsi128_si32(_mm_max_epu32(most, _mm_shuffle_epi32(most, 1))));
  }
  ZEROCORE_DETAIL_AVX2 static void count_from(Word& to, std::uint32_t first) {
    to = Word{0, 1, 2, 3, 4, 5, 6, 7} + first;
  }
  ZEROCORE_DETAIL_AVX2 static void replace_nan(Float& a, const Float& by) {
    a = _mm256_blendv_ps(a, by, _mm256_cmp_ps(a, a, _CMP_UNORD_Q));
  }

  ZEROCORE_DETAIL_AVX2 static void widen(Word& to, const std::uint16_t* from) {
    to = Word(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  }
  ZEROCORE_DETAIL_AVX2 static void widen(Word& to, const std::uint8_t* from) {
    to = Word(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
  }
  ZEROCORE_DETAIL_AVX2 static void widen(Float& to, const f16* from) {
    to = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }

  /// One shuffle, in place of a widening and a shift.
  ZEROCORE_DETAIL_AVX2 static void widen(Float& to, const bf16* from) {
    const __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
    constexpr Word upper_halves{0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};
    to = Float(_mm256_shuffle_epi8(both, __m256i(upper_halves)));
  }

  /// Two registers take as many instructions as one would.
  ZEROCORE_DETAIL_AVX2 static void narrow(std::uint16_t* to, const Word& first, const Word& second) {
    const __m256i interleaved = _mm256_packus_epi32(__m256i(first), __m256i(second));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(interleaved, 0b11'01'10'00));
  }
  ZEROCORE_DETAIL_AVX2 static void narrow(std::uint8_t* to, const Word& a, const Word& b, const Word& c,
                                          const Word& d) {
    const __m256i interleaved =
        _mm256_packus_epi16(_mm256_packus_epi32(__m256i(a), __m256i(b)), _mm256_packus_epi32(__m256i(c), __m256i(d)));
    constexpr Word in_order{0, 4, 1, 5, 2, 6, 3, 7};
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permutevar8x32_epi32(interleaved, __m256i(in_order)));
  }
  ZEROCORE_DETAIL_AVX2 static void narrow(std::uint8_t* to, const Word& from) {
    const __m128i halves =
        _mm_packus_epi32(_mm256_castsi256_si128(__m256i(from)), _mm256_extracti128_si256(__m256i(from), 1));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packus_epi16(halves, halves));
  }
  ZEROCORE_DETAIL_AVX2 static void narrow(f16* to, const Float& from) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(from, _MM_FROUND_TO_NEAREST_INT));
  }

  template <class Loop>
  ZEROCORE_DETAIL_AVX2 __attribute__((noinline, flatten)) static void run(const Loop& loop) {
    loop.template operator()<Avx2>();
  }
};

}  // namespace zerocore::detail

#undef ZEROCORE_DETAIL_AVX2

#endif
