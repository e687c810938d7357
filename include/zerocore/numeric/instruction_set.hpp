#pragma once

#include <cstdint>
#include <vector>

#include <zerocore/numeric/isa/avx2.hpp>
#include <zerocore/numeric/isa/avx512.hpp>
#include <zerocore/numeric/isa/neon.hpp>
#include <zerocore/numeric/isa/portable.hpp>

namespace zerocore {

/// The vector instructions of the host kernels. All give the same bits.
enum class InstructionSet { portable, avx2, avx512, neon };

constexpr const char* to_string(InstructionSet set) {
  constexpr const char* names[] = {"portable", "avx2", "avx512", "neon"};
  return names[static_cast<int>(set)];
}

/// Those that this processor runs, the fastest last.
inline std::vector<InstructionSet> available_instruction_sets() {
  std::vector<InstructionSet> sets{InstructionSet::portable};
#if defined(__x86_64__)
  // Every processor with AVX2 has F16C, which clang 14 cannot ask about.
  if (__builtin_cpu_supports("avx2")) sets.push_back(InstructionSet::avx2);
  if (__builtin_cpu_supports("avx512f")) sets.push_back(InstructionSet::avx512);
#elif defined(__aarch64__)
  sets.push_back(InstructionSet::neon);
#endif
  return sets;
}

namespace detail {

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

}  // namespace detail
}  // namespace zerocore
