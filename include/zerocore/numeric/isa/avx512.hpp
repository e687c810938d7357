#pragma once

#if defined(__x86_64__)

#include <immintrin.h>

#include <cstdint>

#include <zerocore/numeric/isa/portable.hpp>

#define ZEROCORE_DETAIL_AVX512 __attribute__((target("avx512f")))

namespace zerocore::detail {

// The zero-masking forms stand in for the plain ones, which draw false warnings of uninitialised use from g++ 12.
struct Avx512 : VectorArithmetic {
  static constexpr int width = 16;
  static constexpr __mmask16 all = 0xffff;
  using Float = float __attribute__((vector_size(64)));
  using Word = std::uint32_t __attribute__((vector_size(64)));

  ZEROCORE_DETAIL_AVX512 static void broadcast(Word& to, std::uint32_t value) { to = Word{} + value; }
  ZEROCORE_DETAIL_AVX512 static void multiply(Float& a, const Float& b) {
    Float product = a * b;
    asm("" : "+v"(product));  // see keep_unfused
    a = product;
  }
  ZEROCORE_DETAIL_AVX512 static void divide(Float& a, const Float& b) { asm("vdivps %1, %0, %0" : "+v"(a) : "v"(b)); }
  ZEROCORE_DETAIL_AVX512 static void sqrt(Float& a) { asm("vsqrtps %0, %0" : "+v"(a)); }
  ZEROCORE_DETAIL_AVX512 static bool any_top_bit(const Word& a) {
    return _mm512_cmplt_epi32_mask(__m512i(a), __m512i{}) != 0;
  }
  ZEROCORE_DETAIL_AVX512 static void less(Word& mask, const Float& a, const Float& b) { mask = Word(a < b); }
  ZEROCORE_DETAIL_AVX512 static void equal(Word& mask, const Float& a, const Float& b) { mask = Word(a == b); }
  ZEROCORE_DETAIL_AVX512 static void max(Word& a, const Word& b) {
    a = Word(_mm512_maskz_max_epu32(all, __m512i(a), __m512i(b)));
  }
  ZEROCORE_DETAIL_AVX512 static void min(Word& a, const Word& b) {
    a = Word(_mm512_maskz_min_epu32(all, __m512i(a), __m512i(b)));
  }
  ZEROCORE_DETAIL_AVX512 static std::uint32_t largest(const Word& a) {
    const __m256i half = _mm256_max_epu32(_mm512_maskz_extracti64x4_epi64(0xf, __m512i(a), 0),
                                          _mm512_maskz_extracti64x4_epi64(0xf, __m512i(a), 1));
    __m128i most = _mm_max_epu32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
    most = _mm_max_epu32(most, _mm_shuffle_epi32(most, 0b01'00'11'10));
    return static_cast<std::uint32_t>(_mm_cvtsi128_si32(_mm_max_epu32(most, _mm_shuffle_epi32(most, 1))));
  }
  ZEROCORE_DETAIL_AVX512 static void count_from(Word& to, std::uint32_t first) {
    to = Word{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + first;
  }
  ZEROCORE_DETAIL_AVX512 static void replace_nan(Float& a, const Float& by) {
    a = _mm512_mask_mov_ps(a, _mm512_cmp_ps_mask(a, a, _CMP_UNORD_Q), by);
  }

  ZEROCORE_DETAIL_AVX512 static void widen(Word& to, const std::uint16_t* from) {
    to = Word(_mm512_maskz_cvtepu16_epi32(all, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))));
  }
  ZEROCORE_DETAIL_AVX512 static void widen(Word& to, const std::uint8_t* from) {
    to = Word(_mm512_maskz_cvtepu8_epi32(all, _mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  }
  ZEROCORE_DETAIL_AVX512 static void widen(Float& to, const f16* from) {
    to = _mm512_maskz_cvtph_ps(all, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }

  ZEROCORE_DETAIL_AVX512 static void narrow(std::uint16_t* to, const Word& from) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_maskz_cvtepi32_epi16(all, __m512i(from)));
  }
  ZEROCORE_DETAIL_AVX512 static void narrow(std::uint8_t* to, const Word& from) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(all, __m512i(from)));
  }
  ZEROCORE_DETAIL_AVX512 static void narrow(f16* to, const Float& from) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_maskz_cvtps_ph(all, from, _MM_FROUND_TO_NEAREST_INT));
  }

  template <class Loop>
  ZEROCORE_DETAIL_AVX512 __attribute__((noinline, flatten)) static void run(const Loop& loop) {
    loop.template operator()<Avx512>();
  }
};

}  // namespace zerocore::detail

#undef ZEROCORE_DETAIL_AVX512

#endif
