#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include <zerocore/kernels/cuda/cuda_handles.hpp>
#include <zerocore/kernels/cuda/entry_points.cuh>

namespace zerocore::detail::gpu {

/// Runs tasks on one stream, in a workspace of fixed size: a launch never allocates on the GPU. Tasks that outgrow the
/// workspace, at about 500 of them, take more than one launch.
class Launcher {
  static constexpr std::size_t page_bytes = 64 << 10;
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

  /// With `Measured`, it also writes the statistics that the tasks ask for. No row may be empty.
  template <bool Measured, class Kernel>
  void run(std::span<const Task<Kernel>> tasks) {
    using Tiles = std::conditional_t<Measured, MeasureTiles<Kernel>, RunTiles<Kernel>>;
    constexpr std::int64_t most_blocks = Measured ? most_measured_blocks : INT32_MAX;
    static_assert(sizeof(Entry<Kernel>) <= page_bytes, "A rule's Coefficients are too large for a GPU.");
    Tiles tiles{};
    if constexpr (Measured) {
      tiles.partial = reinterpret_cast<GradientStats*>(on_device(offsetof(DeviceLayout, partial)));
      tiles.arrived = reinterpret_cast<unsigned*>(on_device(offsetof(DeviceLayout, arrived)));
    }
    std::vector<Entry<Kernel>> entries;
    int blocks = 0;
    const auto flush = [&] {
      fill(tiles.table, entries);
      // `<<<>>>` and Thrust would report through the thread's last error, which may be one that the user's code left.
      void* argument = &tiles;
      check_cuda(
          cudaLaunchKernel(kernel_for(tiles), static_cast<unsigned>(blocks), threads_per_block, &argument, 0, stream_),
          "launching a kernel");
      entries.clear();
      blocks = 0;
    };
    for (const Task<Kernel>& task : tasks) {
      const std::int64_t more = Tiles::blocks_for(task.row.size);
      const bool full = entries.size() == most_tasks || (entries.size() + 1) * sizeof(Entry<Kernel>) > page_bytes;
      if (full || blocks + more > most_blocks) flush();
      entries.push_back({task, blocks, static_cast<int>(more)});
      blocks += static_cast<int>(more);
    }
    if (blocks > 0) flush();
  }

 private:
  using Workspace = std::unique_ptr<std::byte[], CudaFree>;

  static Workspace reserve(Memory memory, std::int64_t bytes) {
    if (void* data = cuda_allocate(memory, bytes)) return {static_cast<std::byte*>(data), {memory}};
    throw OutOfMemory(text("CudaDevice could not allocate ", ByteCount{bytes}, " of ", to_string(memory),
                           " memory for launching kernels"));
  }

  [[nodiscard]] std::byte* on_device(std::size_t offset) const { return &device_[offset]; }

  /// One table on the device is enough, since the stream runs each kernel before it copies the next table.
  template <class Kernel>
  void fill(Table<Kernel>& table, const std::vector<Entry<Kernel>>& entries) {
    const std::size_t bytes = entries.size() * sizeof(Entry<Kernel>);
    const bool fits = bytes <= Table<Kernel>::room;
    void* const copy = std::memcpy(fits ? table.arguments : stage(bytes), entries.data(), bytes);
    table.count = static_cast<int>(entries.size());
    table.uploaded = fits ? nullptr : reinterpret_cast<const Entry<Kernel>*>(on_device(offsetof(DeviceLayout, table)));
    if (fits) return;
    check_cuda(cudaMemcpyAsync(on_device(offsetof(DeviceLayout, table)), copy, bytes, cudaMemcpyHostToDevice, stream_),
               "uploading a table");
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
  Workspace device_ = reserve(Memory::device, sizeof(DeviceLayout));
  Workspace host_ = reserve(Memory::host, pages* page_bytes);
  std::array<CudaEvent, pages> page_read_;
  std::size_t page_ = 0;
  std::size_t used_ = 0;
};

}  // namespace zerocore::detail::gpu
