// What each thread of a launch does. Every task's row is cut into tiles, one for each thread block, in which
// neighbouring threads take neighbouring values. A row's short last tile leaves some threads idle.
#pragma once

#include <cstddef>
#include <cstdint>

#include <zerocore/kernels/cuda/lanes.cuh>
#include <zerocore/numeric/kernel.hpp>

namespace zerocore::detail::gpu {

/// A task, and the consecutive thread blocks that work on it.
template <class Kernel>
struct Entry {
  Task<Kernel> task;
  int first_block;
  int blocks;
};

/// A launch's entries, in the order of their thread blocks. A few travel in its arguments, which spares an upload.
template <class Kernel>
struct Table {
  static constexpr std::size_t room = 2048;

  const Entry<Kernel>* uploaded;  ///< Null if they are in `arguments`.
  int count;
  alignas(Entry<Kernel>) std::byte arguments[room];

  [[nodiscard]] ZEROCORE_KERNEL const Entry<Kernel>& at(int index) const {
    return uploaded != nullptr ? entry(uploaded, index) : reinterpret_cast<const Entry<Kernel>*>(arguments)[index];
  }

  [[nodiscard]] ZEROCORE_KERNEL int index_of(int block) const {
    int low = 0;
    ZEROCORE_DETAIL_KEEP_ROLLED for (int high = count - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (block < at(middle).first_block) {
        high = middle - 1;
      } else {
        low = middle;
      }
    }
    return low;
  }
};

/// Each thread takes one turn.
template <class Kernel>
struct RunTiles {
  using Shape = Tuning<Kernel>;

  Table<Kernel> table;

  static std::int64_t blocks_for(std::int64_t size) { return divide_up(size, Shape::items_per_block); }

  ZEROCORE_KERNEL void operator()(int block, int thread) const {
    using V = ThreadLanes<Kernel>;
    const Entry<Kernel>& own = table.at(table.index_of(block));  // A copy would hold registers throughout.
    const std::int64_t at = (block - own.first_block) * Shape::items_per_block +
                            static_cast<unsigned>(thread) / Shape::threads_per_granule * V::size;
    if (at < own.task.row.size) own.task.kernel.template apply<V>(own.task.row, at);
  }
};

/// Member by member: nvcc would assign the whole a byte at a time.
ZEROCORE_KERNEL void write(GradientStats* to, const GradientStats& stats) {
  GradientStats& target = entry(in_global_memory(to), 0);
  target.squares = stats.squares;
  target.magnitudes = stats.magnitudes;
  target.largest_bits = stats.largest_bits;
}

/// Also takes the statistics of each row's results. Each thread block leaves its own in `partial`, and the last one
/// of a row to do so adds them up in a fixed order. So one launch is enough, and timing changes no bit.
template <class Kernel>
struct MeasureTiles {
  using Shape = Tuning<Kernel>;

  Table<Kernel> table;
  GradientStats* partial;  ///< For each thread block.
  unsigned* arrived;       ///< For each entry. It is zero between launches.

  static std::int64_t blocks_for(std::int64_t size) {
    return divide_up(size, measured_per_block(size, Shape::items_per_block));
  }

  /// Runs the kernel on one thread's values.
  [[nodiscard]] ZEROCORE_KERNEL GradientStats run(int index, int block, int thread) const {
    using V = ThreadLanes<Kernel>;
    const Entry<Kernel> own = table.at(index);
    const std::int64_t each = measured_per_block(own.task.row.size, Shape::items_per_block);
    const std::int64_t begin = (block - own.first_block) * each;
    const std::int64_t end = begin + each < own.task.row.size ? begin + each : own.task.row.size;
    GradientStats stats;
    ZEROCORE_DETAIL_KEEP_ROLLED for (std::int64_t at = begin + thread * V::size; at < end;
                                     at += Shape::items_per_block) {
      V value = abs(own.task.kernel.template apply<V>(own.task.row, at));
      clear_padding(value, own.task.row.size - at);
      stats += stats_of(value);
    }
    return stats;
  }

  /// For one thread of each thread block. Says whether that one has to finish the row.
  [[nodiscard]] ZEROCORE_KERNEL bool leave(int index, int block, const GradientStats& stats) const {
    write(partial + block, stats);
    return arrives_last(&entry(arrived, index), table.at(index).blocks);
  }

  /// One thread's share of what the row's thread blocks have left.
  [[nodiscard]] ZEROCORE_KERNEL GradientStats collect(int index, int thread) const {
    const Entry<Kernel>& own = table.at(index);
    GradientStats stats;
    ZEROCORE_DETAIL_KEEP_ROLLED for (int block = thread; block < own.blocks; block += threads_per_block) {
      stats += entry<const GradientStats>(partial, own.first_block + block);
    }
    return stats;
  }

 private:
  /// Folding the lanes at every turn keeps the running sums in five registers.
  template <class V>
  ZEROCORE_KERNEL static GradientStats stats_of(const V& magnitudes) {
    const std::uint32_t peak = largest(magnitudes.bits());
    const float scale = scale_for_squares(peak);
    const V scaled = magnitudes * scale;
    return unscaled((scaled * scaled).sum(), scaled.sum(), scale, peak);
  }
};

}  // namespace zerocore::detail::gpu
