// The single GPU instructions that kernels are made of. The tests' stand-in replaces this file and launch.cuh.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include <zerocore/numeric/half.hpp>

// With an explicit rounding mode, ptxas never fuses an operation; .ftz is the host kernels' rule for denormals. So no
// flag that the user gives nvcc changes a result. The host's side of a kernel function is compiled, but never called.
#if defined(__CUDA_ARCH__)
#define ZEROCORE_DETAIL_PTX(code, kind, out, a, b) asm(code : kind(out) : "f"(a), "f"(b))
#else
#define ZEROCORE_DETAIL_PTX(code, kind, out, a, b) ((void)(out), (void)(a), (void)(b), __builtin_trap())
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

ZEROCORE_KERNEL float from_f16(std::uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
ZEROCORE_KERNEL std::uint16_t to_f16(float value) { return __half_as_ushort(__float2half_rn(value)); }

/// One scalar, which the compiler keeps whole. It takes a uint4 apart, and may not put it together again, and it does
/// a memcpy a byte at a time.
using Pack = unsigned __int128;

ZEROCORE_KERNEL void load(std::uint32_t* words, const void* from) {
  const Pack pack = *static_cast<const Pack*>(from);
  ZEROCORE_DETAIL_UNROLL for (int w = 0; w < 4; ++w) words[w] = static_cast<std::uint32_t>(pack >> (32 * w));
}

ZEROCORE_KERNEL void store(void* to, const std::uint32_t* words) {
  *static_cast<Pack*>(to) = Pack{words[0]} | Pack{words[1]} << 32 | Pack{words[2]} << 64 | Pack{words[3]} << 96;
}

/// Reads or writes one entry of a launch's tables.
template <class T>
ZEROCORE_KERNEL T& entry(T* table, std::int64_t index) {
  return table[index];
}

}  // namespace zerocore::detail::gpu

#undef ZEROCORE_DETAIL_PTX
