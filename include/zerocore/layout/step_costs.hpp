// The bytes that each part of a step moves on one rank.
#pragma once

#include <algorithm>
#include <cstdint>

#include <zerocore/layout/plan_result.hpp>
#include <zerocore/layout/reduction.hpp>

namespace zerocore::detail {

/// Work by the processor next to a chunk's home.
inline Traffic at_home(const PlacedChunk& placed, std::int64_t bytes, std::int64_t stored) {
  if (placed.residence.memory == Memory::device) return {.gpu = bytes};
  return {.host = bytes, .disk = placed.on_disk() ? stored : 0};
}

inline Traffic update_traffic(const PlacedChunk& placed, std::int64_t sum_bytes) {
  const std::int64_t size = placed.chunk.shard_size, sum = size * sum_bytes;
  const std::int64_t stored = placed.bytes_for(size).total() - size * placed.sum_bytes();
  Traffic traffic = at_home(placed, sum + 2 * placed.state_bytes(size), sum + 2 * stored);
  if (placed.residence.windowed())
    traffic = {.gpu = traffic.host, .up = sum + stored, .down = stored, .disk = traffic.disk};
  if (placed.has_copy_of_weights() && placed.residence.behind_bus()) traffic.up += size * placed.weight_bytes();
  return traffic;
}

/// What a rank sends in an all-gather of a chunk's weights.
inline std::int64_t weights_sent(const PlacedChunk& placed) {
  const Chunk& chunk = placed.chunk;
  return (chunk.shards - 1) * (chunk.weight_packing.bits > 0 ? chunk.weight_packing.bytes(chunk.shard_size)
                                                             : chunk.shard_size * placed.weight_bytes());
}

/// The reductions at the step, and the all-gather of the new weights.
inline Traffic between_ranks(const PlacedChunk& placed) {
  const Chunk& chunk = placed.chunk;
  const Reduction replicas = Reduction::among_replicas(placed);
  const std::int64_t own = std::min(chunk.replica_slice(), chunk.shard_size);
  // The last replicas' shares may be short, which only unpacked transfers take advantage of.
  Traffic traffic{.sent = replicas.packing.bits > 0
                              ? replicas.sent() + (chunk.replicas - 1) * replicas.packed
                              : (chunk.shard_size - own + (chunk.replicas - 1) * own) * placed.sum_bytes()};
  if (chunk.stage < 2) traffic.sent += Reduction::among_shards(placed).sent();
  if (chunk.weights_resident()) traffic.sent += weights_sent(placed);
  const int trips = (chunk.stage < 2 && chunk.shards > 1 ? 1 : 0) + (chunk.replicas > 1 ? 2 : 0);
  const std::int64_t out = trips * chunk.sum_size() * placed.sum_bytes();
  const std::int64_t back = trips * chunk.shard_size * placed.sum_bytes();
  if (placed.residence.behind_bus()) traffic = traffic + Traffic{.up = out, .down = back};
  if (placed.on_disk()) traffic.disk = out + back;
  return traffic;
}

inline void add_costs(StepCosts& costs, const PlacedChunk& placed) {
  const Chunk& chunk = placed.chunk;
  if (!chunk.weights_resident()) {
    const std::int64_t own = chunk.shard_size * placed.weight_bytes();
    const std::int64_t stored = placed.format.keeps_weights ? own : chunk.shard_size * placed.format.master_bytes;
    costs.gathers = costs.gathers + Traffic{.up = placed.residence.behind_bus() ? own : 0,
                                            .disk = placed.on_disk() ? stored : 0,
                                            .sent = weights_sent(placed)};
  }
  if (!chunk.trainable) return;
  const bool alone = chunk.alone();
  const std::int64_t given = placed.downloaded_bytes(), sum = chunk.sum_size() * placed.sum_bytes();
  const Traffic commit{.down = placed.residence.behind_bus() ? given : 0,
                       .sent = chunk.reduces_at_commit() ? Reduction::among_shards(placed).sent() : 0};
  costs.first_commits = costs.first_commits + commit + Traffic{.disk = placed.on_disk() ? (alone ? given : sum) : 0};
  costs.later_commits = costs.later_commits + commit + at_home(placed, given + 2 * sum, 2 * sum);
  const Traffic shared = between_ranks(placed);
  costs.update_after_one =
      costs.update_after_one + shared + update_traffic(placed, alone ? placed.weight_bytes() : placed.sum_bytes());
  costs.update_after_several = costs.update_after_several + shared + update_traffic(placed, placed.sum_bytes());
}

}  // namespace zerocore::detail
