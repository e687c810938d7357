#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include <zerocore/layout/memory_usage.hpp>
#include <zerocore/model/ids.hpp>

namespace zerocore {

/// What a placement policy is told about this rank's shard of one chunk.
struct ChunkInfo {
  std::size_t index = 0;
  UnitId unit{};
  std::int64_t bytes = 0;  ///< What it takes of the device's memory when it lives there.
  Memory home = Memory::host;
  /// How many gathers lie before its unit's next one, going by the last step. The maximum, if that step had none.
  std::int64_t next_use = std::numeric_limits<std::int64_t>::max();
};

/// What an adaptive placement policy is told.
struct PlacementContext {
  std::span<const ChunkInfo> chunks{};  ///< Those that may move now.
  std::int64_t held_bytes = 0;          ///< All that the optimizer holds on the device, or will need for its buffers.
  std::int64_t spare_bytes = 0;  ///< What is free beside that when the model is at its largest. It may be negative.
};

/// Asks for a chunk to have another home.
struct ChunkMove {
  std::size_t index = 0;
  Memory to = Memory::host;
};

/// Chooses each chunk's home: the memory where its optimizer state, its gradient sum and, at stage 3, its weights live.
/// It moves nothing itself. Ranks may choose differently. Only a DiskPlacement, or a class derived from it, may choose
/// the disk.
///
/// The host updates what the GPU does not hold, unless the optional `bool updated_on_device(const ChunkInfo&)` is true.
/// That is asked once, and not for the chunks of a LayerwiseRule or a MatrixRule.
///
/// Optional members, for a policy that moves chunks between the host and the device:
/// - `std::vector<ChunkMove> first_homes(const PlacementContext&)` amends `place` before any chunk is allocated.
/// - `std::vector<ChunkMove> give_way(const PlacementContext&)` is asked at a gather, when less memory is free than in
///   the last step. Only moves to the host are made.
/// - `std::vector<ChunkMove> rebalance(const PlacementContext&)` is asked after each step.
/// - `std::optional<std::size_t> evict(const PlacementContext&)` names a chunk to leave a full device.
/// - `std::optional<std::int64_t> budget() const` limits the bytes that the optimizer holds on the device.
template <class P>
concept PlacementPolicy = requires(P& placement, const ChunkInfo& chunk) {
  { placement.place(chunk) } -> std::same_as<Memory>;
};

namespace detail {

template <class P>
concept NeedsAccelerator = P::needs_accelerator;

}  // namespace detail

}  // namespace zerocore
