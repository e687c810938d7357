#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include <zerocore/kernels/cuda/cuda_handles.hpp>

namespace zerocore::detail::gpu {

/// The most that one launch's table takes.
inline constexpr std::size_t page_bytes = 64 << 10;

using Workspace = std::unique_ptr<std::byte[], CudaFree>;

inline Workspace reserve_workspace(Memory memory, std::int64_t bytes) {
  if (void* data = cuda_allocate(memory, bytes)) return {static_cast<std::byte*>(data), {memory}};
  throw OutOfMemory(text("CudaDevice could not allocate ", ByteCount{bytes}, " of ", to_string(memory),
                         " memory for launching kernels"));
}

/// Pinned memory for tables that are read long after their launch was queued. It grows by a page when it has to.
class PinnedTables {
 public:
  std::byte* take(std::size_t bytes) {
    if (used_ + bytes > page_bytes) {
      ++page_;
      used_ = 0;
    }
    if (page_ == pages_.size()) {
      pages_.push_back(reserve_workspace(Memory::host, page_bytes));
      std::memset(pages_.back().get(), 0, page_bytes);  // A table that is never written has rows of no elements.
    }
    used_ += bytes;
    return &pages_[page_][used_ - bytes];
  }

  void reuse() { page_ = used_ = 0; }

 private:
  std::vector<Workspace> pages_;
  std::size_t page_ = 0;
  std::size_t used_ = 0;
};

}  // namespace zerocore::detail::gpu
