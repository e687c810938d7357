#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include <zerocore/kernels/cuda/entry_points.cuh>
#include <zerocore/kernels/cuda/pinned_tables.hpp>

namespace zerocore::detail::gpu {

/// The tasks of one launch.
template <class Kernel>
struct Grid {
  std::vector<Entry<Kernel>> entries;
  int blocks = 0;

  [[nodiscard]] std::size_t bytes() const { return entries.size() * sizeof(Entry<Kernel>); }
};

/// Runs tasks on one stream, in a workspace of fixed size: a launch never allocates on the GPU. Tasks that outgrow the
/// workspace, at about 500 of them, take more than one launch.
class Launcher {
  static constexpr std::size_t pages = 8;
  static constexpr std::size_t most_tasks = 1024;
  static constexpr int most_measured_blocks = 2 * most_measured_blocks_per_row;

  struct DeviceLayout {
    std::byte table[page_bytes];
    GradientStats partial[most_measured_blocks];
    unsigned arrived[most_tasks];
  };

 public:
  explicit Launcher(cudaStream_t stream) : stream_(stream) {
    for (CudaEvent& event : page_read_) event = make_event();
    const CudaStream idle = make_stream();  // `stream` may be busy for long
    check_cuda(
        cudaMemsetAsync(on_device(offsetof(DeviceLayout, arrived)), 0, sizeof(DeviceLayout::arrived), idle.get()),
        "clearing memory");
    check_cuda(cudaStreamSynchronize(idle.get()), "clearing memory");
  }
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;

  template <class Tiles, class Kernel>
  static std::vector<Grid<Kernel>> divide(std::span<const Task<Kernel>> tasks) {
    constexpr std::int64_t most_blocks = std::is_same_v<Tiles, RunTiles<Kernel>> ? INT32_MAX : most_measured_blocks;
    static_assert(sizeof(Entry<Kernel>) <= page_bytes, "A rule's Coefficients are too large for a GPU.");
    constexpr std::size_t most_entries = std::min(most_tasks, page_bytes / sizeof(Entry<Kernel>));
    std::vector<Grid<Kernel>> grids;
    for (const Task<Kernel>& task : tasks) {
      const std::int64_t more = Tiles::blocks_for(task.row.size);
      if (grids.empty() || grids.back().entries.size() == most_entries || grids.back().blocks + more > most_blocks)
        grids.emplace_back();
      grids.back().entries.push_back({task, grids.back().blocks, static_cast<int>(more)});
      grids.back().blocks += static_cast<int>(more);
    }
    return grids;
  }

  /// With `Measured`, it also writes the statistics that the tasks ask for. No row may be empty.
  template <bool Measured, class Kernel>
  void run(std::span<const Task<Kernel>> tasks) {
    using Tiles = std::conditional_t<Measured, MeasureTiles<Kernel>, RunTiles<Kernel>>;
    Tiles tiles{};
    if constexpr (Measured) {
      tiles.partial = reinterpret_cast<GradientStats*>(on_device(offsetof(DeviceLayout, partial)));
      tiles.arrived = reinterpret_cast<unsigned*>(on_device(offsetof(DeviceLayout, arrived)));
    }
    for (const Grid<Kernel>& grid : divide<Tiles>(tasks)) {
      const bool fits = grid.bytes() <= Table<Kernel>::room;
      const void* const table =
          std::memcpy(fits ? tiles.table.arguments : stage(grid.bytes()), grid.entries.data(), grid.bytes());
      start(tiles, grid, fits ? nullptr : table);
    }
  }

  /// The grid's entries are those that lie in this pinned memory when the stream gets here.
  template <class Kernel>
  void run_from(const std::byte* table, const Grid<Kernel>& grid) {
    RunTiles<Kernel> tiles{};
    start(tiles, grid, table);
  }

  /// Pinned memory for `run_from`. It lasts as long as the graph that is being captured, or else until `reuse_lasting`.
  std::byte* take_lasting(std::size_t bytes) { return (captured_ != nullptr ? *captured_ : lasting_).take(bytes); }
  void reuse_lasting() { lasting_.reuse(); }

  /// A graph reads its tables at each launch, so it has to own them. Null ends the capture.
  void capture_into(PinnedTables* tables) { captured_ = tables; }

 private:
  [[nodiscard]] std::byte* on_device(std::size_t offset) const { return &device_[offset]; }

  /// `pinned` is null if the table is in the arguments. One table on the device is enough, since the stream runs each
  /// kernel before it copies the next table.
  template <class Tiles, class Kernel>
  void start(Tiles& tiles, const Grid<Kernel>& grid, const void* pinned) {
    std::byte* const table = on_device(offsetof(DeviceLayout, table));
    tiles.table.count = static_cast<int>(grid.entries.size());
    tiles.table.uploaded = pinned != nullptr ? reinterpret_cast<const Entry<Kernel>*>(table) : nullptr;
    if (pinned != nullptr)
      check_cuda(cudaMemcpyAsync(table, pinned, grid.bytes(), cudaMemcpyHostToDevice, stream_), "uploading a table");
    // `<<<>>>` and Thrust would report through the thread's last error, which may be one that the user's code left.
    void* argument = &tiles;
    check_cuda(cudaLaunchKernel(kernel_for(tiles), static_cast<unsigned>(grid.blocks), threads_per_block, &argument, 0,
                                stream_),
               "launching a kernel");
  }

  /// Pinned bytes that no copy is still to read. The host waits only if it is a whole ring of pages ahead.
  std::byte* stage(std::size_t bytes) {
    if (captured_ != nullptr) return captured_->take(bytes);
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
  Workspace device_ = reserve_workspace(Memory::device, sizeof(DeviceLayout));
  Workspace host_ = reserve_workspace(Memory::host, pages* page_bytes);
  std::array<CudaEvent, pages> page_read_;
  std::size_t page_ = 0;
  std::size_t used_ = 0;
  PinnedTables lasting_;
  PinnedTables* captured_ = nullptr;
};

}  // namespace zerocore::detail::gpu
