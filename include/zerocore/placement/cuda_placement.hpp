#pragma once

#include <zerocore/placement/placement_policy.hpp>

namespace zerocore {

/// Keeps every chunk on the device, which also updates it.
struct CudaPlacement {
  static constexpr bool needs_accelerator = true;

  [[nodiscard]] static Memory place(const ChunkInfo&) { return Memory::device; }
};

static_assert(PlacementPolicy<CudaPlacement>);

}  // namespace zerocore
