#pragma once

#include <cstdint>

#include <zerocore/numeric/isa/portable.hpp>
#include <zerocore/numeric/lanes.hpp>

// A kernel is a trivially copyable functor that a processor runs over a table of rows, a block at a time:
//
//   using Row = ...;                                        // has `size`, in elements
//   static constexpr int granule;                           // 1, or the one block size that it accepts
//   template <class V> void apply(const Row&, std::int64_t at) const;
//
// The library's arrays are padded to whole blocks, so a kernel may read and write past the end of its row. A kernel
// that is measured returns its results from `apply`, and reads them again in `result<V>(row, at)`.

namespace zerocore {

/// Specialise it as true for a storage or a rule that loads and stores values only through its block's pointers. A GPU
/// then spreads a block of moments over neighbouring threads. If not, one thread holds a whole granule, which is slow.
template <class Policy>
inline constexpr bool splits_across_threads = false;

}  // namespace zerocore

namespace zerocore::detail {

/// Parameters and shards start at multiples of this many elements. It is a multiple of every block size, and keeps
/// views 256-byte aligned.
inline constexpr std::int64_t element_alignment = 128;

/// A value type to check concepts with.
using ProbeLanes = Lanes<Portable, 16>;

/// One parameter's elements within a kernel's arrays.
struct Row {
  std::int64_t offset = 0;
  std::int64_t size = 0;
  std::int64_t source = 0;  ///< Their offset in an input that is laid out differently.
};

/// All that norms and overflow checks need to know about some gradients.
struct GradientStats {
  double squares = 0;
  double magnitudes = 0;
  std::uint32_t largest_bits = 0;  ///< Of a float's magnitude. As integers, NaN > infinity > all finite values.

  [[nodiscard]] ZEROCORE_KERNEL bool finite() const { return largest_bits < float_infinity; }
  [[nodiscard]] ZEROCORE_KERNEL bool has_nan() const { return largest_bits > float_infinity; }

  ZEROCORE_KERNEL GradientStats& operator+=(const GradientStats& other) {
    squares += other.squares;
    magnitudes += other.magnitudes;
    largest_bits = other.largest_bits > largest_bits ? other.largest_bits : largest_bits;
    return *this;
  }
};

/// One row with a kernel of its own, so that one launch on a GPU can work on rows of different arrays.
template <class Kernel>
struct Task {
  Kernel kernel;
  typename Kernel::Row row;
  GradientStats* stats = nullptr;  ///< Where a measured kernel's statistics go, if anywhere.
};

/// The blocks of a row that start at begin, begin + step, ... and before end.
struct Blocks {
  std::int64_t begin;
  std::int64_t end;
  std::int64_t step;
};

/// A GPU's kernel reads its pointers from a table, so nvcc has to be told that they lead to global memory.
template <class T>
ZEROCORE_KERNEL T* in_global_memory(T* pointer) {
#if defined(__CUDA_ARCH__)
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

/// Clears the lanes that lie past the end of a row, where `remaining` elements were left.
template <class V>
ZEROCORE_KERNEL void clear_padding(V& block, std::int64_t remaining) {
  if (__builtin_expect(remaining < V::size, 0)) block = block.first(static_cast<int>(remaining));
}

/// The power of two by which values up to `peak` must be multiplied for their squares to stay within fp32's range.
ZEROCORE_KERNEL float scale_for_squares(std::uint32_t peak) {
  const std::uint32_t exponent = peak >> 23;
  return exponent > 127 + 50 ? 0x1p-80F : exponent != 0 && exponent < 127 - 30 ? 0x1p80F : 1;
}

template <class V>
ZEROCORE_KERNEL double sum_of_lanes(const V& value) {
  alignas(16) float lanes[to_size(V::size)];
  value.store(lanes);
  double sums[4] = {};
  ZEROCORE_DETAIL_UNROLL for (int lane = 0; lane < V::size; ++lane) sums[lane % 4] += static_cast<double>(lanes[lane]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/// Runs a kernel on some blocks and measures its results. Lanes add up in fp32, so give it at most about 64 blocks.
template <class V, class Kernel>
ZEROCORE_KERNEL GradientStats measure(const Kernel& kernel, const typename Kernel::Row& row, Blocks blocks) {
  V squares = 0.0F;
  V magnitudes = 0.0F;
  typename V::Bits peaks = 0U;
  for (std::int64_t at = blocks.begin; at < blocks.end; at += blocks.step) {
    V value = abs(kernel.template apply<V>(row, at));
    clear_padding(value, row.size - at);
    squares = squares + value * value;
    magnitudes = magnitudes + value;
    peaks = max(peaks, value.bits());
  }

  // Squares of very large or small values leave fp32's range. Such blocks are rare, and are read again to be scaled.
  const std::uint32_t peak = largest(peaks);
  const float scale = scale_for_squares(peak);
  double unscale = 1;
  if (__builtin_expect(scale != 1, 0)) {
    unscale = 1 / static_cast<double>(scale);
    squares = magnitudes = 0.0F;
    for (std::int64_t at = blocks.begin; at < blocks.end; at += blocks.step) {
      V value = abs(kernel.template result<V>(row, at)) * scale;
      clear_padding(value, row.size - at);
      squares = squares + value * value;
      magnitudes = magnitudes + value;
    }
  }
  return {sum_of_lanes(squares) * unscale * unscale, sum_of_lanes(magnitudes) * unscale, peak};
}

}  // namespace zerocore::detail
