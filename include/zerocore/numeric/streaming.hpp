// Stores that go past the caches. An ordinary store first reads its line from memory, which is wasted on an array that
// is overwritten whole and is too large to stay cached.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include <zerocore/numeric/lanes.hpp>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace zerocore::detail {

/// Whether an array of this size is better written past the caches.
constexpr bool is_worth_streaming(std::int64_t bytes) { return bytes >= 2 << 20; }

/// `to` is 16-byte aligned. Other threads see the bytes only after `end_streaming`.
template <std::size_t Bytes>
ZEROCORE_KERNEL void stream_to(void* to, const void* from) {
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
  ZEROCORE_DETAIL_UNROLL for (std::size_t i = 0; i < Bytes / 16; ++i) {
    _mm_stream_si128(static_cast<__m128i*>(to) + i, _mm_loadu_si128(static_cast<const __m128i*>(from) + i));
  }
#else
  memcpy(to, from, Bytes);
#endif
}

ZEROCORE_DETAIL_INLINE void end_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

/// memcpy streams only from a size that it derives from the last cache, which a virtual machine may put at hundreds of
/// megabytes. `to` is 16-byte aligned.
inline void stream_copy(std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr std::size_t line = 64;
  std::size_t at = 0;
  for (; at + line <= bytes; at += line) {
    fetch_ahead<line>(from + at);
    stream_to<line>(to + at, from + at);
  }
  std::memcpy(to + at, from + at, bytes - at);
  end_streaming();
}

}  // namespace zerocore::detail
