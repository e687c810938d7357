// Rare passes over this rank's state. A GPU makes them on what it holds, and the host on the rest, a window at a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <zerocore/engine/state/windows.hpp>

namespace zerocore::detail {

/// Null unless a GPU holds the shard and has them. All earlier work on the shard has then ended.
inline DeviceAlgorithms* algorithms_for(Context& context, const Shard& shard) {
  DeviceAlgorithms* const found =
      shard.residence.memory == Memory::device ? context.code(shard.chunk).algorithms : nullptr;
  if (found != nullptr) context.streams.submit(StreamRole::host, Homes::whole(shard).allocations(), [](Launch) {});
  return found;
}

/// The first of a piece's masters whose magnitude has at least these bits, or else its size.
ZEROCORE_DETAIL_RARE inline std::int64_t find_master(Context& context, Windows& windows, const Shard& shard,
                                                     const Piece& piece, std::uint32_t least_bits) {
  if (DeviceAlgorithms* gpu = algorithms_for(context, shard)) {
    const auto found = gpu->find_master(Homes::whole(shard).arrays(), {piece.in_shard, piece.size}, least_bits);
    if (found) return *found;
  }
  std::vector<float> masters;
  for (std::int64_t at = 0; at < piece.size; at += Windows::size) {
    masters.resize(to_size(std::min(Windows::size, piece.size - at)));
    windows.read(shard, {}, piece.in_shard + at, masters);
    if (const std::size_t found = find_magnitude(masters, least_bits); found < masters.size())
      return at + static_cast<std::int64_t>(found);
  }
  return piece.size;
}

/// In a piece of a complete gradient sum. As the update sees them: denormal floats, and so bf16 values, are zeros.
ZEROCORE_DETAIL_RARE inline std::int64_t count_zeros(Context& context, Windows& windows, const Shard& shard,
                                                     const Piece& piece, DataType type) {
  if (DeviceAlgorithms* gpu = algorithms_for(context, shard)) {
    const std::byte* const sum = Homes::whole(shard).sum_at(piece.in_shard, type).data();
    if (const auto zeros = gpu->count_zeros(sum, type != DataType::f32, piece.size)) return *zeros;
  }
  std::int64_t zeros = 0;
  windows.read_sum(shard, type, piece.in_shard, piece.size, [&](std::int64_t, std::span<const float> values) {
    for (const float value : values) zeros += (bit_cast<std::uint32_t>(value) & float_infinity) == 0 ? 1 : 0;
  });
  return zeros;
}

/// Exchanges a piece's masters with their moving average. With `aside`, which has room for the shard, the average stays
/// and the masters go there instead; or they come back from there, unless `averaging`.
ZEROCORE_DETAIL_RARE inline void swap_with_average(Context& context, Windows& windows, const Shard& shard,
                                                   const Piece& piece, float* aside, bool averaging) {
  if (DeviceAlgorithms* gpu = aside == nullptr ? algorithms_for(context, shard) : nullptr) {
    const Span all = Homes::whole(shard);
    auto* const average = reinterpret_cast<float*>(all.average_at(0).data());
    if (gpu->swap_with_average(all.arrays(), average, {piece.in_shard, piece.size})) return;
  }
  std::vector<float> masters, average;
  for (std::int64_t at = piece.in_shard, end = at + piece.size; at < end; at += Windows::size) {
    average.resize(to_size(std::min(Windows::size, end - at)));
    masters.resize(average.size());
    const std::span<float> kept = aside != nullptr ? std::span(aside + at, average.size()) : masters;
    if (aside != nullptr && !averaging) {
      windows.write(shard, {}, at, kept);
      continue;
    }
    windows.read(shard, {}, at, kept);
    windows.read(shard, StateField::average(), at, average);
    windows.write(shard, {}, at, average);
    if (aside == nullptr) windows.write(shard, StateField::average(), at, kept);
  }
}

}  // namespace zerocore::detail
