#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include <zerocore/placement/cpu_placement.hpp>
#include <zerocore/placement/state_file.hpp>

namespace harness {

/// What becomes of the chunks that a composition would keep on the host.
struct Offload {
  /// If positive, three chunks in four go to a disk. 1 gives the smallest pages, of 128 elements.
  std::int64_t page_memory = 0;
  double gpu_share = 0;
  std::function<void(int rank)> before_disk_access{};  ///< On any thread.
};

/// Its disk is in memory, and starts as NaN.
struct ChosenHomes {
  Offload offload{};
  int rank = 0;

  [[nodiscard]] zerocore::Memory place(const zerocore::ChunkInfo& chunk) const {
    return offload.page_memory > 0 && chunk.index % 4 != 3 ? zerocore::Memory::disk : zerocore::Memory::host;
  }
  [[nodiscard]] bool updated_on_device(const zerocore::ChunkInfo& chunk) const {
    return zerocore::CpuPlacement{offload.gpu_share}.updated_on_device(chunk);
  }
  [[nodiscard]] std::int64_t page_memory_bytes() const { return offload.page_memory; }
  [[nodiscard]] std::unique_ptr<zerocore::detail::StateFile> create_state_file(std::int64_t bytes) const {
    return std::make_unique<File>(*this, bytes);
  }

 private:
  class File final : public zerocore::detail::StateFile {
   public:
    File(const ChosenHomes& homes, std::int64_t bytes)
        : homes_(homes), bytes_(static_cast<std::size_t>(bytes), std::byte{0xff}) {}

    void read(std::int64_t at, std::span<std::byte> to) override {
      std::copy_n(find(at, to.size()), to.size(), to.data());
    }
    void write(std::int64_t at, std::span<const std::byte> from) override {
      std::ranges::copy(from, find(at, from.size()));
    }

   private:
    std::byte* find(std::int64_t at, std::size_t size) {
      if (homes_.offload.before_disk_access) homes_.offload.before_disk_access(homes_.rank);
      return &bytes_.at(static_cast<std::size_t>(at) + size - 1) + 1 - size;
    }

    const ChosenHomes& homes_;
    std::vector<std::byte> bytes_;
  };
};

}  // namespace harness
