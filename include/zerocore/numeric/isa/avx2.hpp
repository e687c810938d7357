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
  ZEROCORE_DETAIL_AVX2 static void sqrt(Float& a) { a = _mm256_sqrt_ps(a); }
  ZEROCORE_DETAIL_AVX2 static void less(Word& mask, const Float& a, const Float& b) { mask = Word(a < b); }
  ZEROCORE_DETAIL_AVX2 static void equal(Word& mask, const Float& a, const Float& b) { mask = Word(a == b); }
  ZEROCORE_DETAIL_AVX2 static void max(Word& a, const Word& b) { a = Word(_mm256_max_epu32(__m256i(a), __m256i(b))); }

  ZEROCORE_DETAIL_AVX2 static void widen(Word& to, const std::uint16_t* from) {
    to = Word(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  }
  ZEROCORE_DETAIL_AVX2 static void widen(Word& to, const std::uint8_t* from) {
    to = Word(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
  }
  ZEROCORE_DETAIL_AVX2 static void widen(Float& to, const f16* from) {
    to = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }

  ZEROCORE_DETAIL_AVX2 static void narrow(std::uint16_t* to, const Word& from) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), pack(from));
  }
  ZEROCORE_DETAIL_AVX2 static void narrow(std::uint8_t* to, const Word& from) {
    const __m128i halves = pack(from);
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packus_epi16(halves, halves));
  }
  ZEROCORE_DETAIL_AVX2 static void narrow(f16* to, const Float& from) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(from, _MM_FROUND_TO_NEAREST_INT));
  }

  template <class Loop>
  ZEROCORE_DETAIL_AVX2 __attribute__((noinline, flatten)) static void run(const Loop& loop) {
    loop.template operator()<Avx2>();
  }

 private:
  ZEROCORE_DETAIL_AVX2 static __m128i pack(const Word& words) {
    return _mm_packus_epi32(_mm256_castsi256_si128(__m256i(words)), _mm256_extracti128_si256(__m256i(words), 1));
  }
};

}  // namespace zerocore::detail

#undef ZEROCORE_DETAIL_AVX2

#endif
