#pragma once

#include <cstddef>

#include <zerocore/errors.hpp>
#include <zerocore/placement/placement_policy.hpp>

namespace zerocore {
namespace detail {

inline void check_gpu_share(double share) {
  if (!(share >= 0 && share <= 1)) fail<UsageError>("gpu_share is ", share, ", but must be from 0 to 1");
}

}  // namespace detail

/// Keeps every chunk in host memory.
struct CpuPlacement {
  /// The share of the chunks that a GPU updates, by copying their state in and out. The host's cores update the rest
  /// meanwhile. It pays where they are slow against the bus.
  double gpu_share = 0;

  [[nodiscard]] static Memory place(const ChunkInfo&) { return Memory::host; }

  /// Spreads the GPU's chunks evenly among the host's.
  [[nodiscard]] bool updated_on_device(const ChunkInfo& chunk) const {
    detail::check_gpu_share(gpu_share);
    const auto among = [&](std::size_t chunks) {
      return static_cast<std::size_t>(gpu_share * static_cast<double>(chunks));
    };
    return among(chunk.index + 1) > among(chunk.index);
  }
};

static_assert(PlacementPolicy<CpuPlacement>);

}  // namespace zerocore
