// The single GPU instructions that kernels are made of. The tests' stand-in replaces this file and entry_points.cuh.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include <zerocore/numeric/half.hpp>

// With an explicit rounding mode, ptxas never fuses an operation; .ftz is the host kernels' rule for denormals. So no
// flag that the user gives nvcc changes a result. The host's side of a kernel function is compiled, but never called.
#if defined(__CUDA_ARCH__)
#define ZEROCORE_DETAIL_PTX(code, kind, out, a, b) asm(code : kind(out) : "f"(a), "f"(b))
#define ZEROCORE_DETAIL_ON_GPU(value) (value)
#else
#define ZEROCORE_DETAIL_PTX(code, kind, out, a, b) ((void)(out), (void)(a), (void)(b), __builtin_trap())
#define ZEROCORE_DETAIL_ON_GPU(value) (__builtin_trap(), 0)
#endif

namespace zerocore::detail::gpu {

ZEROCORE_KERNEL void add(float& a, float b) { ZEROCORE_DETAIL_PTX("add.rn.ftz.f32 %0, %1, %2;", "=f", a, a, b); }
ZEROCORE_KERNEL void subtract(float& a, float b) { ZEROCORE_DETAIL_PTX("sub.rn.ftz.f32 %0, %1, %2;", "=f", a, a, b); }
ZEROCORE_KERNEL void multiply(float& a, float b) { ZEROCORE_DETAIL_PTX("mul.rn.ftz.f32 %0, %1, %2;", "=f", a, a, b); }
ZEROCORE_KERNEL void divide(float& a, float b) { ZEROCORE_DETAIL_PTX("div.rn.ftz.f32 %0, %1, %2;", "=f", a, a, b); }
ZEROCORE_KERNEL void square_root(float& a) { ZEROCORE_DETAIL_PTX("sqrt.rn.ftz.f32 %0, %1;", "=f", a, a, a); }

ZEROCORE_KERNEL void less(std::uint32_t& mask, float a, float b) {
  ZEROCORE_DETAIL_PTX("set.lt.ftz.u32.f32 %0, %1, %2;", "=r", mask, a, b);
}
ZEROCORE_KERNEL void equal(std::uint32_t& mask, float a, float b) {
  ZEROCORE_DETAIL_PTX("set.eq.ftz.u32.f32 %0, %1, %2;", "=r", mask, a, b);
}

ZEROCORE_KERNEL void add_times_zero(float& sum, float a) { sum = fmaf(a, 0.0F, sum); }
ZEROCORE_KERNEL bool is_nan([[maybe_unused]] float a) { return ZEROCORE_DETAIL_ON_GPU(isnan(a)); }

ZEROCORE_KERNEL float from_f16(std::uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
ZEROCORE_KERNEL std::uint16_t to_f16(float value) { return __half_as_ushort(__float2half_rn(value)); }

/// One scalar, which the compiler keeps whole. It takes a uint4 apart, and may not put it together again, and it does
/// a memcpy a byte at a time.
template <int Words>
using Pack =
    std::conditional_t<Words == 4, unsigned __int128, std::conditional_t<Words == 2, std::uint64_t, std::uint32_t>>;

/// One aligned access, of 1, 2 or 4 words.
template <int Words>
ZEROCORE_KERNEL void load(std::uint32_t* words, const void* from) {
  const Pack<Words> pack = *static_cast<const Pack<Words>*>(from);
  ZEROCORE_DETAIL_UNROLL for (int w = 0; w < Words; ++w) words[w] = static_cast<std::uint32_t>(pack >> (32 * w));
}

template <int Words>
ZEROCORE_KERNEL void store(void* to, const std::uint32_t* words) {
  Pack<Words> pack = 0;
  ZEROCORE_DETAIL_UNROLL for (int w = 0; w < Words; ++w) pack |= Pack<Words>{words[w]} << (32 * w);
  *static_cast<Pack<Words>*>(to) = pack;
}

/// Each hexadecimal digit of `selector` picks one byte of the result: 0 to 3 from `low`, and 4 to 7 from `high`.
ZEROCORE_KERNEL std::uint32_t pick_bytes([[maybe_unused]] std::uint32_t low, [[maybe_unused]] std::uint32_t high,
                                         [[maybe_unused]] std::uint32_t selector) {
  return ZEROCORE_DETAIL_ON_GPU(__byte_perm(low, high, selector));
}

ZEROCORE_KERNEL unsigned thread_index() { return ZEROCORE_DETAIL_ON_GPU(threadIdx.x); }

/// The value that the thread `thread_index() ^ distance` gives. All of an aligned group of `GroupSize` threads must
/// call it.
template <int GroupSize>
ZEROCORE_KERNEL std::uint32_t shuffle_xor([[maybe_unused]] std::uint32_t value, [[maybe_unused]] int distance) {
  [[maybe_unused]] const std::uint32_t mask = (~0U >> (32 - GroupSize))
                                              << (thread_index() % 32 / GroupSize * GroupSize);
  return ZEROCORE_DETAIL_ON_GPU(__shfl_xor_sync(mask, value, distance));
}

/// Says whether this is the last of `count` callers. If so, it sees what the others wrote before they called, and the
/// counter is back at zero.
ZEROCORE_KERNEL bool arrives_last([[maybe_unused]] unsigned* counter, int count) {
  const auto last = static_cast<unsigned>(count - 1);
  unsigned before = 0;
#if defined(__CUDA_ARCH__)
  __threadfence();
  before = atomicInc(counter, last);
  __threadfence();
#endif
  return before == last;
}

/// Reads or writes one entry of a launch's tables.
template <class T>
ZEROCORE_KERNEL T& entry(T* table, std::int64_t index) {
  return table[index];
}

}  // namespace zerocore::detail::gpu

#undef ZEROCORE_DETAIL_PTX
#undef ZEROCORE_DETAIL_ON_GPU
