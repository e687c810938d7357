// The order in which a GPU adds up the statistics of a row. The host follows it for the sums that it keeps for a GPU,
// so that the norm has the same bits under every placement.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include <zerocore/numeric/dispatch.hpp>
#include <zerocore/numeric/kernel.hpp>

namespace zerocore::detail::gpu {

inline constexpr int threads_per_block = 256;
/// Eight 16-bit values fill a 128-bit access.
inline constexpr int gradients_per_thread = 8;

/// In a kernel that measures, a thread takes at least this many turns before its thread block adds up the results,
inline constexpr int least_measured_turns = 4;
/// and more where a row would otherwise need more thread blocks than this. One of them adds up all of theirs.
inline constexpr int most_measured_blocks_per_row = 2048;

/// How many consecutive elements of a row each thread block measures. It depends on the row alone, so that statistics
/// do not depend on what else is in the launch.
ZEROCORE_KERNEL std::int64_t measured_per_block(std::int64_t size, std::int64_t items_per_turn) {
  const std::int64_t turns = (size - 1) / (items_per_turn * most_measured_blocks_per_row) + 1;
  return (turns < least_measured_turns ? least_measured_turns : turns) * items_per_turn;
}

/// Of one thread's values in one turn, whose sums were taken after multiplying by `scale_for_squares(peak)`.
ZEROCORE_KERNEL GradientStats unscaled(float squares, float magnitudes, float scale, std::uint32_t peak) {
  const double unscale = scale == 1 ? 1 : scale < 1 ? 0x1p80 : 0x1p-80;
  return {static_cast<double>(squares) * unscale * unscale, static_cast<double>(magnitudes) * unscale, peak};
}

using ThreadStats = std::array<GradientStats, threads_per_block>;

/// As cub::BlockReduce does: a tree of neighbours within each warp, and then the warps in turn.
inline GradientStats reduce_block(ThreadStats threads) {
  constexpr std::size_t warp = 32;
  for (std::size_t distance = 1; distance < warp; distance *= 2) {
    for (std::size_t thread = 0; thread < threads.size(); thread += 2 * distance)
      threads[thread] += threads[thread + distance];
  }
  for (std::size_t first = warp; first < threads.size(); first += warp) threads[0] += threads[first];
  return threads[0];
}

/// What a row's last thread block makes of the results of all of them.
inline GradientStats reduce_row(std::span<const GradientStats> blocks) {
  ThreadStats threads{};
  for (std::size_t block = 0; block < blocks.size(); ++block) threads[block % threads.size()] += blocks[block];
  return reduce_block(threads);
}

/// What one thread block makes of its elements. They are padded to a multiple of 16.
template <class T>
GradientStats measure_block([[maybe_unused]] const T* values, [[maybe_unused]] std::int64_t size) {
  ThreadStats threads{};
#if !defined(__CUDA_ARCH__)
  using V = ProbeLanes;
  constexpr std::size_t lanes = V::size, each = gradients_per_thread;
  [[maybe_unused]] const KernelArithmetic arithmetic;
  for (std::int64_t at = 0; at < size; at += V::size) {
    V value = abs(V::load(values + at));
    clear_padding(value, size - at);
    std::uint32_t bits[lanes], peaks[lanes / each] = {};
    float scales[lanes], magnitudes[lanes], squares[lanes];
    value.bits().store(bits);
    for (std::size_t lane = 0; lane < lanes; ++lane) peaks[lane / each] = std::max(peaks[lane / each], bits[lane]);
    for (std::size_t lane = 0; lane < lanes; ++lane) scales[lane] = scale_for_squares(peaks[lane / each]);
    const V scaled = value * V::load(scales);
    scaled.store(magnitudes);
    (scaled * scaled).store(squares);
    for (std::size_t first = 0; first < lanes; first += each) {
      for (std::size_t lane = first + 1; lane < first + each; ++lane) {
        squares[first] += squares[lane];
        magnitudes[first] += magnitudes[lane];
      }
      threads[(to_size(at) + first) / each % threads.size()] +=
          unscaled(squares[first], magnitudes[first], scales[first], peaks[first / each]);
    }
  }
#endif
  return reduce_block(threads);
}

}  // namespace zerocore::detail::gpu
