// The bytes that each part of a step moves on one rank.
#pragma once

#include <algorithm>
#include <cstdint>

#include <zerocore/layout/footprint.hpp>

namespace zerocore::detail {

struct Traffic {
  std::int64_t gpu = 0;   ///< In the GPU's memory.
  std::int64_t host = 0;  ///< By the host's cores.
  std::int64_t up = 0;    ///< Across the bus, to the GPU,
  std::int64_t down = 0;  ///< and from it.
  std::int64_t disk = 0;
  std::int64_t sent = 0;  ///< To other ranks.

  friend Traffic operator+(const Traffic& a, const Traffic& b) {
    return {a.gpu + b.gpu, a.host + b.host, a.up + b.up, a.down + b.down, a.disk + b.disk, a.sent + b.sent};
  }
};

struct StepCosts {
  std::int64_t parameters = 0;   ///< Of the model that this rank computes with.
  bool deferred = false;         ///< See Options::defer_update.
  Traffic gathers;               ///< Of every unit once.
  Traffic first_commits;         ///< Of the step's first pass.
  Traffic later_commits;         ///< Of each other pass.
  Traffic update_after_one;      ///< All that follows a step's only pass,
  Traffic update_after_several;  ///< or its last.

  void add(const PlacedChunk& placed) {
    const Chunk& chunk = placed.chunk;
    const std::int64_t others = (chunk.shards - 1) * chunk.shard_size;
    if (!chunk.weights_resident()) {
      const std::int64_t own = chunk.shard_size * placed.weight_bytes();
      const std::int64_t stored = placed.format.keeps_weights ? own : chunk.shard_size * placed.format.master_bytes;
      gathers = gathers + Traffic{.up = placed.residence.behind_bus() ? own : 0,
                                  .disk = placed.on_disk() ? stored : 0,
                                  .sent = others * placed.weight_bytes()};
    }
    if (!chunk.trainable) return;
    const bool alone = chunk.alone();
    const std::int64_t given = placed.downloaded_bytes(), sum = chunk.sum_size() * placed.sum_bytes();
    const Traffic commit{.down = placed.residence.behind_bus() ? given : 0,
                         .sent = chunk.reduces_at_commit() ? others * placed.weight_bytes() : 0};
    first_commits = first_commits + commit + Traffic{.disk = placed.on_disk() ? (alone ? given : sum) : 0};
    later_commits = later_commits + commit + at_home(placed, given + 2 * sum, 2 * sum);
    const Traffic shared = between_ranks(placed);
    update_after_one = update_after_one + shared + update(placed, alone ? placed.weight_bytes() : placed.sum_bytes());
    update_after_several = update_after_several + shared + update(placed, placed.sum_bytes());
  }

 private:
  /// Work by the processor next to a chunk's home.
  static Traffic at_home(const PlacedChunk& placed, std::int64_t bytes, std::int64_t stored) {
    if (placed.residence.memory == Memory::device) return {.gpu = bytes};
    return {.host = bytes, .disk = placed.on_disk() ? stored : 0};
  }

  static Traffic update(const PlacedChunk& placed, std::int64_t sum_bytes) {
    const std::int64_t size = placed.chunk.shard_size, sum = size * sum_bytes;
    const std::int64_t stored = placed.bytes_for(size).total() - size * placed.sum_bytes();
    Traffic traffic = at_home(placed, sum + 2 * placed.state_bytes(size), sum + 2 * stored);
    if (placed.residence.windowed())
      return {.gpu = traffic.host, .up = sum + stored, .down = stored, .disk = traffic.disk};
    if (placed.has_copy_of_weights()) traffic.up = size * placed.weight_bytes();
    return traffic;
  }

  /// The reductions at the step, and the all-gather of the new weights.
  static Traffic between_ranks(const PlacedChunk& placed) {
    const Chunk& chunk = placed.chunk;
    const std::int64_t others = (chunk.shards - 1) * chunk.shard_size;
    const std::int64_t own = std::min(chunk.replica_slice(), chunk.shard_size);
    const std::int64_t reduced = (chunk.stage < 2 ? others : 0) + chunk.shard_size - own + (chunk.replicas - 1) * own;
    Traffic traffic{.sent =
                        reduced * placed.sum_bytes() + (chunk.weights_resident() ? others * placed.weight_bytes() : 0)};
    const int trips = (chunk.stage < 2 && chunk.shards > 1 ? 1 : 0) + (chunk.replicas > 1 ? 2 : 0);
    const std::int64_t out = trips * chunk.sum_size() * placed.sum_bytes();
    const std::int64_t back = trips * chunk.shard_size * placed.sum_bytes();
    if (placed.residence.behind_bus()) traffic = traffic + Traffic{.up = out, .down = back};
    if (placed.on_disk()) traffic.disk = out + back;
    return traffic;
  }
};

}  // namespace zerocore::detail
