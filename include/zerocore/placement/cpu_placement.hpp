#pragma once

#include <zerocore/placement/placement_policy.hpp>

namespace zerocore {

/// Keeps every chunk in host memory, where the host's cores update it.
struct CpuPlacement {
  [[nodiscard]] static Memory place(const ChunkInfo&) { return Memory::host; }
};

static_assert(PlacementPolicy<CpuPlacement>);

}  // namespace zerocore
