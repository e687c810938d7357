// The random bits of stochastic rounding. They depend only on the seed, the parameter's name, its step count and the
// element, so a run has the same ones on any ranks, threads and processor, and after a resume.
#pragma once

#include <cstdint>
#include <string_view>

#include <zerocore/numeric/scalars.hpp>

namespace zerocore::detail {

/// Given in place of random bits, it makes stochastic rounding round to nearest.
inline constexpr std::uint32_t one_half = 0x80000000;

/// What a counter grows by from one element to the next: 2^32 over the golden ratio.
inline constexpr std::uint32_t counter_stride = 0x9e3779b9;

constexpr std::uint64_t parameter_key(std::uint64_t seed, std::string_view name) {
  std::uint64_t key = mix_bits(seed + 1);
  for (const char letter : name) key = mix_bits(key + static_cast<unsigned char>(letter));
  return key;
}

constexpr std::uint32_t counter_after(std::uint32_t counter, std::int64_t elements) {
  return counter + static_cast<std::uint32_t>(elements) * counter_stride;
}

/// The counter of one element of a parameter, in one step.
constexpr std::uint32_t counter_of(std::uint64_t key, std::int64_t step, std::int64_t element) {
  return counter_after(static_cast<std::uint32_t>(mix_bits(key + static_cast<std::uint64_t>(step))), element);
}

/// The random bits of a block that lies `at` elements after the one with this counter.
///
/// A step's first counter is well mixed already, so one element's bits are independent from step to step. The little
/// mixing here only has to part neighbours.
template <class Bits>
class RandomBits {
 public:
  ZEROCORE_KERNEL RandomBits(std::uint32_t counter, std::int64_t at)
      : mixed_(Bits::lane_numbers() * counter_stride + (counter + static_cast<std::uint32_t>(at) * counter_stride)) {
    mixed_ = mixed_ ^ mixed_ >> 15;
  }

  /// Draw 0 is the master's, and 1 + m is moment m's.
  [[nodiscard]] ZEROCORE_KERNEL Bits draw(int number) const {
    return mixed_ * (0x297a2d39U + static_cast<std::uint32_t>(number) * 0x5bd1e996U);
  }

 private:
  Bits mixed_;
};

}  // namespace zerocore::detail
