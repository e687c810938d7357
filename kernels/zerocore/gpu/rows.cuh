// Spreads a table of rows over GPU threads. Rows are cut into tiles, each the work of one group of threads, in which
// neighbouring threads take neighbouring blocks. A row's short last tile leaves some threads idle.
#pragma once

#include <cstdint>

#include <zerocore/gpu/lanes.cuh>
#include <zerocore/numeric/kernel.hpp>

namespace zerocore::detail::gpu {

inline constexpr int group_threads = 256;

/// Says which tiles belong to each row. A table of one row travels in the launch's arguments, with no upload.
struct TileIndex {
  const int* ends = nullptr;  ///< For each row, one past its last tile.
  int rows = 0;
  int tiles = 0;

  [[nodiscard]] ZEROCORE_KERNEL int begin(int row) const { return row == 0 ? 0 : entry(ends, row - 1); }
  [[nodiscard]] ZEROCORE_KERNEL int end(int row) const { return row == rows - 1 ? tiles : entry(ends, row); }

  [[nodiscard]] ZEROCORE_KERNEL int row_of(int tile) const {
    int low = 0;
    for (int high = rows - 1; low < high;) {
      const int middle = (low + high) / 2;
      if (tile < entry(ends, middle)) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }
};

template <class Row>
struct Table {
  TileIndex index;
  std::int64_t tile_size;
  const Row* rows;
  Row first;

  struct Tile {
    Row row;
    std::int64_t begin;
  };

  [[nodiscard]] ZEROCORE_KERNEL Tile tile(int number) const {
    const int row = index.row_of(number);
    if (row == 0) return {first, number * tile_size};
    return {entry(rows, row), (number - index.begin(row)) * tile_size};
  }
};

/// One block for each thread.
template <class Kernel>
struct RunBlock {
  using V = ThreadLanes<Kernel>;
  static constexpr std::int64_t tile_size = std::int64_t{group_threads} * V::size;

  Kernel kernel;
  Table<typename Kernel::Row> table;

  ZEROCORE_KERNEL void operator()(std::int64_t thread) const {
    const auto tile = table.tile(static_cast<int>(thread / group_threads));
    const std::int64_t at = tile.begin + thread % group_threads * V::size;
    if (at < tile.row.size) kernel.template block<V>(tile.row, at);
  }
};

/// Several blocks for each thread, which spreads the cost of adding up the group's statistics.
template <class Kernel>
struct MeasureBlocks {
  using V = ThreadLanes<Kernel>;
  static constexpr std::int64_t step = RunBlock<Kernel>::tile_size;
  static constexpr std::int64_t smallest_tile = 8 * step;

  Kernel kernel;
  Table<typename Kernel::Row> table;

  ZEROCORE_KERNEL GradientStats operator()(int group, int thread) const {
    const auto tile = table.tile(group);
    const std::int64_t end = smaller(tile.begin + table.tile_size, tile.row.size);
    GradientStats stats;
    for (std::int64_t at = tile.begin + std::int64_t{thread} * V::size; at < end; at += measured_together) {
      stats += measure<V>(kernel, tile.row, {at, smaller(at + measured_together, end), step});
    }
    return stats;
  }

 private:
  static constexpr std::int64_t measured_together = 64 * step;

  ZEROCORE_KERNEL static std::int64_t smaller(std::int64_t a, std::int64_t b) { return a < b ? a : b; }
};

/// A thread's share of the statistics of one row's tiles.
struct SumTiles {
  TileIndex index;
  const GradientStats* tiles;

  ZEROCORE_KERNEL GradientStats operator()(int row, int thread) const {
    GradientStats stats;
    for (int tile = index.begin(row) + thread, end = index.end(row); tile < end; tile += group_threads) {
      stats += entry(tiles, tile);
    }
    return stats;
  }
};

}  // namespace zerocore::detail::gpu
