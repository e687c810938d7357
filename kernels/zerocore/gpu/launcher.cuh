#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>

#include <zerocore/device/cuda_handles.hpp>
#include <zerocore/gpu/launch.cuh>
#include <zerocore/gpu/rows.cuh>

namespace zerocore::detail::gpu {

/// Runs kernels over tables of rows, on one stream, in a workspace of fixed size: a launch never allocates. A table
/// that outgrows the workspace, at about a thousand rows, takes more than one launch.
class Launcher {
  static constexpr std::size_t page_bytes = 64 << 10;
  static constexpr std::size_t pages = 8;
  static constexpr std::int64_t most_measured_tiles = 4096;
  static constexpr std::int64_t device_bytes = page_bytes + most_measured_tiles * sizeof(GradientStats);
  static constexpr std::int64_t host_bytes = pages * page_bytes;

 public:
  explicit Launcher(cudaStream_t stream) : stream_(stream) {
    for (CudaEvent& event : page_read_) event = make_event();
  }
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;

  template <class Kernel>
  void run(const Kernel& kernel, std::span<const typename Kernel::Row> rows) {
    using Body = RunBlock<Kernel>;
    for_each_batch(rows, [&](auto batch, std::size_t) {
      const Body body{kernel, upload(batch, Body::tile_size)};
      check_cuda(for_each(stream_, std::int64_t{body.table.index.tiles} * group_threads, body), "launching a kernel");
    });
  }

  /// Also writes the statistics of each row's results to pinned memory, unless `stats` is null.
  template <class Kernel>
  void measure(const Kernel& kernel, std::span<const typename Kernel::Row> rows, GradientStats* stats) {
    using Term = MeasureBlocks<Kernel>;
    for_each_batch(rows, [&](auto batch, std::size_t first) {
      std::int64_t elements = 0;
      for (const auto& row : batch) elements += row.size;
      const std::int64_t whole_tiles = most_measured_tiles - std::ssize(batch);
      const Term term{kernel, upload(batch, round_up(elements / whole_tiles + 1, Term::smallest_tile))};
      const TileIndex& index = term.table.index;
      const bool tiles_are_rows = stats != nullptr && index.tiles == index.rows;
      sum(index.tiles, term, tiles_are_rows ? stats + first : tile_stats());
      if (stats != nullptr && !tiles_are_rows) sum(index.rows, SumTiles{index, tile_stats()}, stats + first);
    });
  }

 private:
  using Workspace = std::unique_ptr<std::byte[], CudaFree>;

  static Workspace reserve(Memory memory, std::int64_t bytes) {
    if (void* data = cuda_allocate(memory, bytes)) return {static_cast<std::byte*>(data), {memory}};
    throw OutOfMemory(text("CudaDevice could not allocate ", ByteCount{bytes}, " of ", to_string(memory),
                           " memory for launching kernels"));
  }

  [[nodiscard]] GradientStats* tile_stats() const { return reinterpret_cast<GradientStats*>(&device_[page_bytes]); }

  template <class Term>
  void sum(int groups, const Term& term, GradientStats* sums) {
    check_cuda(sum_groups<group_threads>(stream_, groups, term, sums), "launching a kernel");
  }

  template <class Row, class Visit>
  static void for_each_batch(std::span<const Row> rows, const Visit& visit) {
    constexpr std::size_t most =
        std::min<std::size_t>(page_bytes / (sizeof(Row) + sizeof(int)), most_measured_tiles / 2);
    for (std::size_t first = 0; first < rows.size(); first += most) {
      visit(rows.subspan(first, std::min(most, rows.size() - first)), first);
    }
  }

  /// One table on the device is enough, since the stream runs each kernel before it copies the next table.
  template <class Row>
  Table<Row> upload(std::span<const Row> rows, std::int64_t tile_size) {
    const auto tiles_of = [&](const Row& row) {
      return static_cast<int>(std::max<std::int64_t>(divide_up(row.size, tile_size), 1));
    };
    if (rows.size() == 1) return {{nullptr, 1, tiles_of(rows[0])}, tile_size, nullptr, rows[0]};

    const std::size_t bytes = rows.size_bytes() + rows.size() * sizeof(int);
    std::byte* const staged = stage(bytes);
    std::memcpy(staged, rows.data(), rows.size_bytes());
    int tiles = 0;
    for (std::size_t i = 0; i < rows.size(); ++i) {
      tiles += tiles_of(rows[i]);
      std::memcpy(staged + rows.size_bytes() + i * sizeof(int), &tiles, sizeof(int));
    }
    check_cuda(cudaMemcpyAsync(device_.get(), staged, bytes, cudaMemcpyHostToDevice, stream_), "uploading a table");
    return {{reinterpret_cast<const int*>(&device_[rows.size_bytes()]), static_cast<int>(rows.size()), tiles},
            tile_size,
            reinterpret_cast<const Row*>(device_.get()),
            rows[0]};
  }

  /// Pinned bytes that no copy is still to read. The host waits only if it is a whole ring of pages ahead.
  std::byte* stage(std::size_t bytes) {
    if (used_ + bytes > page_bytes) {
      check_cuda(cudaEventRecord(page_read_[page_].get(), stream_), "recording an event");
      page_ = (page_ + 1) % pages;
      used_ = 0;
      check_cuda(cudaEventSynchronize(page_read_[page_].get()), "running queued work");
    }
    used_ += bytes;
    return &host_[page_ * page_bytes + used_ - bytes];
  }

  cudaStream_t stream_;
  Workspace device_ = reserve(Memory::device, device_bytes);
  Workspace host_ = reserve(Memory::host, host_bytes);
  std::array<CudaEvent, pages> page_read_;
  std::size_t page_ = 0;
  std::size_t used_ = 0;
};

}  // namespace zerocore::detail::gpu
