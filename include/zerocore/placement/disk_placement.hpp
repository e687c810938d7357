#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <utility>

#include <zerocore/placement/cpu_placement.hpp>
#include <zerocore/placement/unnamed_file.hpp>

namespace zerocore {

/// Keeps chunks in a file, one for each rank, and streams them through the host's memory. It works with the host device
/// and with a GPU. The file has no name, so jobs can share a folder and leave nothing in it.
class DiskPlacement {
 public:
  struct Options {
    /// It is created if need be. Choose a local disk. `plan` needs none.
    std::filesystem::path folder{};
    /// The most host memory for the pages that are being read, updated or written. About 128 MiB are used at most.
    std::int64_t memory_bytes = 512 << 20;
    /// Besides that, chunks of up to this many bytes in all live in the host's memory, and never go to the disk.
    std::int64_t resident_bytes = 0;
    /// As in CpuPlacement.
    double gpu_share = 0;
  };

  explicit DiskPlacement(Options options) : options_(std::move(options)) {
    const auto refuse = [](const auto&... cause) { detail::fail<UsageError>("DiskPlacement's ", cause...); };
    if (options_.memory_bytes < 1 << 20)
      refuse("memory_bytes is ", options_.memory_bytes, ", but must be at least 1 MiB");
    if (options_.resident_bytes < 0) refuse("resident_bytes is ", options_.resident_bytes, ", but must be at least 0");
    detail::check_gpu_share(options_.gpu_share);
  }

  [[nodiscard]] Memory place(const ChunkInfo& chunk) {
    if (chunk.index <= std::exchange(last_, chunk.index)) resident_ = 0;  // another model is being placed
    if (options_.resident_bytes == 0 || chunk.bytes > options_.resident_bytes - resident_) return Memory::disk;
    resident_ += chunk.bytes;
    return Memory::host;
  }

  [[nodiscard]] bool updated_on_device(const ChunkInfo& chunk) const {
    return CpuPlacement{options_.gpu_share}.updated_on_device(chunk);
  }

  // The rest is for the engine.

  [[nodiscard]] std::int64_t page_memory_bytes() const { return options_.memory_bytes; }
  [[nodiscard]] std::unique_ptr<detail::StateFile> create_state_file(std::int64_t bytes) const {
    if (options_.folder.empty()) throw UsageError("DiskPlacement's folder is empty: name a folder on the disk to use");
    return std::make_unique<detail::UnnamedFile>(options_.folder, bytes);
  }

 private:
  Options options_;
  std::int64_t resident_ = 0;
  std::size_t last_ = 0;
};

static_assert(PlacementPolicy<DiskPlacement>);

}  // namespace zerocore
