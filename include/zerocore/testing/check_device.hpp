#pragma once

#include <cstdint>
#include <vector>

#include <zerocore/device/compute_device.hpp>
#include <zerocore/testing/non_conforming.hpp>

namespace zerocore::testing {

/// Buffers of up to 4 MiB must be 256-byte aligned and must not overlap.
template <ComputeDevice D>
void check_device(D& device) {
  struct Held {
    D& device;
    Memory memory;
    std::vector<std::pair<void*, std::int64_t>> buffers{};

    ~Held() {
      for (const auto& [pointer, bytes] : buffers) device.deallocate(memory, pointer, bytes);
    }
  };
  const auto address = [](const void* pointer) { return reinterpret_cast<std::intptr_t>(pointer); };
  for (const Memory memory : {Memory::host, detail::Accelerator<D> ? Memory::device : Memory::host}) {
    Held held{device, memory};
    for (const std::int64_t bytes : {1, 24, 256, 1000, 257, 3, 70'000, 4 << 20}) {
      void* const pointer = device.allocate(memory, bytes);
      detail::promise(pointer != nullptr, "there is no room for ", bytes, " bytes of ", to_string(memory), " memory");
      held.buffers.emplace_back(pointer, bytes);
      detail::promise(address(pointer) % 256 == 0, "a buffer of ", bytes, " bytes is not 256-byte aligned");
      for (std::size_t i = 0; i + 1 < held.buffers.size(); ++i) {
        const auto& [other, size] = held.buffers[i];
        detail::promise(address(pointer) >= address(other) + size || address(other) >= address(pointer) + bytes,
                        "buffers of ", size, " and ", bytes, " bytes overlap");
      }
    }
  }
}

}  // namespace zerocore::testing
