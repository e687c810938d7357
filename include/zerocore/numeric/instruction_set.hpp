#pragma once

#include <vector>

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

}  // namespace zerocore
