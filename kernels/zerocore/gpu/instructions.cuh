// The single GPU instructions that kernels are made of. The tests' stand-in replaces this file and launch.cuh.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include <zerocore/numeric/half.hpp>

// With an explicit rounding mode, ptxas never fuses an operation; .ftz is the host kernels' rule for denormals. So no
// flag that the user gives nvcc changes a result. The host's side of a kernel function is compiled, but never called.
#if defined(__CUDA_ARCH__)
#define ZEROCORE_DETAIL_PTX(...) asm(__VA_ARGS__)
#else
#define ZEROCORE_DETAIL_PTX(...) __builtin_trap()
#endif

namespace zerocore::detail::gpu {

ZEROCORE_KERNEL void add(float& a, float b) { ZEROCORE_DETAIL_PTX("add.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); }
ZEROCORE_KERNEL void subtract(float& a, float b) {
  ZEROCORE_DETAIL_PTX("sub.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
}
ZEROCORE_KERNEL void multiply(float& a, float b) {
  ZEROCORE_DETAIL_PTX("mul.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
}
ZEROCORE_KERNEL void divide(float& a, float b) { ZEROCORE_DETAIL_PTX("div.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); }
ZEROCORE_KERNEL void square_root(float& a) { ZEROCORE_DETAIL_PTX("sqrt.rn.ftz.f32 %0, %0;" : "+f"(a)); }

ZEROCORE_KERNEL void less(std::uint32_t& mask, float a, float b) {
  ZEROCORE_DETAIL_PTX("set.lt.ftz.u32.f32 %0, %1, %2;" : "=r"(mask) : "f"(a), "f"(b));
}
ZEROCORE_KERNEL void equal(std::uint32_t& mask, float a, float b) {
  ZEROCORE_DETAIL_PTX("set.eq.ftz.u32.f32 %0, %1, %2;" : "=r"(mask) : "f"(a), "f"(b));
}

ZEROCORE_KERNEL float from_f16(std::uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
ZEROCORE_KERNEL std::uint16_t to_f16(float value) { return __half_as_ushort(__float2half_rn(value)); }

/// Reads 128 aligned bits. A memcpy would read them a byte at a time.
ZEROCORE_KERNEL void load(std::uint32_t* words, const void* from) {
  const uint4 pack = *static_cast<const uint4*>(from);
  words[0] = pack.x, words[1] = pack.y, words[2] = pack.z, words[3] = pack.w;
}

ZEROCORE_KERNEL void store(void* to, const std::uint32_t* words) {
  *static_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
}

/// Reads or writes one entry of a launch's tables.
template <class T>
ZEROCORE_KERNEL T& entry(T* table, std::int64_t index) {
  return table[index];
}

}  // namespace zerocore::detail::gpu

#undef ZEROCORE_DETAIL_PTX
