// Runs a host loop in the instruction set that was chosen at run time.
#pragma once

#include <cstdint>

#include <zerocore/numeric/instruction_set.hpp>
#include <zerocore/numeric/isa/avx2.hpp>
#include <zerocore/numeric/isa/avx512.hpp>
#include <zerocore/numeric/isa/neon.hpp>
#include <zerocore/numeric/isa/portable.hpp>

namespace zerocore::detail {

/// Sets this thread's arithmetic to the kernels' rule, whatever the caller has chosen: round to nearest, no traps,
/// and denormals taken as zero. Moments decay into denormals, which are many times slower on some processors.
class KernelArithmetic {
 public:
  KernelArithmetic(const KernelArithmetic&) = delete;
  KernelArithmetic& operator=(const KernelArithmetic&) = delete;

#if defined(__x86_64__)
  KernelArithmetic() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~KernelArithmetic() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#elif defined(__aarch64__)
  KernelArithmetic() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(std::uint64_t{1} << 24) : "memory");
  }
  ~KernelArithmetic() { asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory"); }

 private:
  std::uint64_t saved_ = 0;
#else
  KernelArithmetic() {}
#endif
};

/// Calls `loop.operator()<Isa>()`, compiled for that instruction set.
template <class Loop>
void run_as([[maybe_unused]] InstructionSet set, [[maybe_unused]] const Loop& loop) {
#if !defined(__CUDA_ARCH__)  // nvcc's device pass has no vector types
  [[maybe_unused]] const KernelArithmetic arithmetic;
#if defined(__x86_64__)
  if (set == InstructionSet::avx512) return Avx512::run(loop);
  if (set == InstructionSet::avx2) return Avx2::run(loop);
#elif defined(__aarch64__)
  if (set == InstructionSet::neon) return Neon::run(loop);
#endif
  Portable::run(loop);
#endif
}

}  // namespace zerocore::detail
