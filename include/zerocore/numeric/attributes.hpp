#pragma once

#if defined(__CUDACC__)
#define ZEROCORE_DETAIL_EVERYWHERE __host__ __device__
#else
#define ZEROCORE_DETAIL_EVERYWHERE
#endif

// Code takes on the instruction set of the loop that it is inlined into, so inlining is not left to chance.
#if defined(__OPTIMIZE__)
#define ZEROCORE_DETAIL_INLINE __attribute__((always_inline)) inline
#else
#define ZEROCORE_DETAIL_INLINE inline
#endif

/// Marks a function that runs inside a kernel: it is inlined into each host loop, and nvcc compiles it for the GPU.
#define ZEROCORE_KERNEL ZEROCORE_DETAIL_EVERYWHERE ZEROCORE_DETAIL_INLINE

#if defined(__CUDA_ARCH__)
#define ZEROCORE_DETAIL_UNROLL _Pragma("unroll")
#elif defined(__OPTIMIZE__) && defined(__NVCC__)
// nvcc passes the pragma on to the host compiler, but would warn that it does not know it.
#define ZEROCORE_DETAIL_UNROLL \
  _Pragma("nv_diagnostic push") _Pragma("nv_diag_suppress 1675") _Pragma("GCC unroll 32") _Pragma("nv_diagnostic pop")
#elif defined(__OPTIMIZE__)
#define ZEROCORE_DETAIL_UNROLL _Pragma("GCC unroll 32")
#else
#define ZEROCORE_DETAIL_UNROLL
#endif

// For a loop that nvcc would unroll at the cost of registers.
#if defined(__CUDA_ARCH__)
#define ZEROCORE_DETAIL_KEEP_ROLLED _Pragma("unroll 1")
#else
#define ZEROCORE_DETAIL_KEEP_ROLLED
#endif
