#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <new>

#include <zerocore/device/compute_device.hpp>
#include <zerocore/layout/formats.hpp>

namespace zerocore {

/// The model computes on the CPU, in ordinary memory.
class HostDevice {
 public:
  [[nodiscard]] static void* allocate(Memory, std::int64_t bytes) {
    if (bytes < mapped_from) return ::operator new(detail::to_size(bytes), alignment, std::nothrow);
    void* pages =
        mmap(nullptr, detail::to_size(bytes + gap), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return nullptr;  // NOLINT(performance-no-int-to-ptr)
#if defined(MADV_HUGEPAGE)
    madvise(pages, detail::to_size(bytes), MADV_HUGEPAGE);
#endif
    return pages;
  }

  static void deallocate(Memory, void* pointer, std::int64_t bytes) {
    if (bytes < mapped_from) return ::operator delete(pointer, alignment);
    munmap(pointer, detail::to_size(bytes + gap));
  }

 private:
  /// From this size a buffer is mapped by itself, so that it gets huge pages, and goes back to the system when freed.
  static constexpr std::int64_t mapped_from = 2 << 20;
  /// Addresses that are never touched. Without them, a chunk's arrays can lie a large power of two apart, and then
  /// evict each other from the first cache: that cost a quarter of an update's speed on an AMD EPYC.
  static constexpr std::int64_t gap = 2 << 20;
  static constexpr auto alignment = static_cast<std::align_val_t>(detail::alignment);
};

static_assert(ComputeDevice<HostDevice>);

}  // namespace zerocore
