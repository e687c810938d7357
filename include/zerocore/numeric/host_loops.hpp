#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include <zerocore/numeric/affinity.hpp>
#include <zerocore/numeric/dispatch.hpp>
#include <zerocore/numeric/kernel.hpp>
#include <zerocore/numeric/streaming.hpp>

namespace zerocore::detail {

/// The same on every instruction set, so that sums are taken in the same order.
template <class Isa, class Kernel>
using HostLanes = Lanes<Isa, Kernel::granule == 1 ? 16 : Kernel::granule>;

/// Runs kernels on the host's cores. Rows are cut into tiles at fixed places, so that no result depends on the
/// number of threads.
class HostLoops {
 public:
  static constexpr std::int64_t tile_size = 1 << 15;

  /// The threads keep to `cores`, unless that is empty.
  HostLoops(InstructionSet set, int threads, const CoreSet& cores = {}) : set_(set), threads_(threads), cores_(cores) {}

  [[nodiscard]] int threads() const { return threads_; }
  [[nodiscard]] const CoreSet& cores() const { return cores_; }

  template <class Kernel>
  void run(const Kernel& kernel, std::span<const typename Kernel::Row> rows) {
    share(cut(rows), [&](std::size_t i) {
      const Tile& tile = tiles_[i];
      run_as(set_, RunLoop<Kernel>{kernel, rows[tile.row], tile.begin, tile.end});
    });
  }

  /// Also writes the statistics of each row's results, unless `stats` is null.
  template <class Kernel>
  void measure(const Kernel& kernel, std::span<const typename Kernel::Row> rows, GradientStats* stats) {
    share(cut(rows), [&](std::size_t i) {
      Tile& tile = tiles_[i];
      run_as(set_, MeasureLoop<Kernel>{kernel, rows[tile.row], tile});
    });
    if (stats == nullptr) return;
    std::fill_n(stats, rows.size(), GradientStats{});
    for (const Tile& tile : tiles_) stats[tile.row] += tile.stats;
  }

  /// Calls `task(i)` for each of some tasks, which have this many elements in all.
  template <class Task>
  void for_each(std::size_t tasks, std::int64_t elements, const Task& task) const {
    share({tasks, elements}, task);
  }

  /// Runs a kernel that is not worth compiling for each instruction set.
  template <class Kernel>
  static void run_portably([[maybe_unused]] const Kernel& kernel, [[maybe_unused]] const typename Kernel::Row& row) {
#if !defined(__CUDA_ARCH__)
    [[maybe_unused]] const KernelArithmetic arithmetic;
    Portable::run(RunLoop<Kernel>{kernel, row, 0, row.size});
#endif
  }

  /// Copies `bytes` bytes, or writes zeros where `from` is null.
  void fill(std::byte* to, const std::byte* from, std::int64_t bytes) const {
    const std::int64_t parts = bytes < 8 * tile_size ? 1 : threads_;
    const std::int64_t part = round_up(divide_up(bytes, parts), 4096);
    const bool streaming = is_worth_streaming(bytes) && reinterpret_cast<std::uintptr_t>(to) % 16 == 0;
    share({to_size(parts), bytes}, [&](std::size_t i) {
      const std::int64_t begin = std::min(bytes, static_cast<std::int64_t>(i) * part);
      const std::size_t size = to_size(std::min(part, bytes - begin));
      if (from != nullptr && streaming) return stream_copy(to + begin, from + begin, size);
      from == nullptr ? std::memset(to + begin, 0, size) : std::memcpy(to + begin, from + begin, size);
    });
  }

 private:
  static constexpr std::int64_t measured_together = 1024;

  struct Tile {
    std::size_t row;
    std::int64_t begin;
    std::int64_t end;
    GradientStats stats;
  };

  struct Work {
    std::size_t tasks;
    std::int64_t elements;
  };

  // The loops copy the kernel and the row, so that the compiler knows that no store changes them.
  template <class Kernel>
  struct RunLoop {
    const Kernel& shared_kernel;
    const typename Kernel::Row& shared_row;
    std::int64_t begin;
    std::int64_t end;

    template <class Isa>
    ZEROCORE_DETAIL_INLINE void operator()() const {
      using V = HostLanes<Isa, Kernel>;
      const Kernel kernel = shared_kernel;
      const typename Kernel::Row row = shared_row;
      for (std::int64_t at = begin, last = end; at < last; at += V::size) kernel.template apply<V>(row, at);
    }
  };

  template <class Kernel>
  struct MeasureLoop {
    const Kernel& shared_kernel;
    const typename Kernel::Row& shared_row;
    Tile& tile;

    template <class Isa>
    ZEROCORE_DETAIL_INLINE void operator()() const {
      using V = HostLanes<Isa, Kernel>;
      const Kernel kernel = shared_kernel;
      const typename Kernel::Row row = shared_row;
      GradientStats stats;
      for (std::int64_t at = tile.begin, last = tile.end; at < last; at += measured_together) {
        stats += detail::measure<V>(kernel, row, {at, std::min(at + measured_together, last), V::size});
      }
      tile.stats = stats;
      end_streaming();
    }
  };

  template <class Rows>
  Work cut(const Rows& rows) {
    tiles_.clear();
    std::int64_t elements = 0;
    for (std::size_t row = 0; row < rows.size(); ++row) {
      const std::int64_t size = rows[row].size;
      for (std::int64_t at = 0; at < size; at += tile_size) {
        tiles_.push_back({row, at, std::min(at + tile_size, size), {}});
      }
      elements += size;
    }
    return {tiles_.size(), elements};
  }

  template <class Task>
  void share(Work work, const Task& task) const {
    if (work.elements < 2 * tile_size) {
      for (std::size_t i = 0; i < work.tasks; ++i) task(i);
      return;
    }
#if defined(_OPENMP)
#pragma omp parallel num_threads(threads_) if (threads_ > 1 && work.tasks > 1)
#endif
    {
      const OnCores near(cores_);
#if defined(_OPENMP)
#pragma omp for schedule(guided) nowait
#endif
      for (std::size_t i = 0; i < work.tasks; ++i) task(i);
    }
  }

  InstructionSet set_;
  int threads_;
  CoreSet cores_;
  std::vector<Tile> tiles_;
};

}  // namespace zerocore::detail
