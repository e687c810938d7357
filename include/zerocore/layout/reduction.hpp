#pragma once

#include <algorithm>
#include <cstdint>

#include <zerocore/layout/footprint.hpp>

namespace zerocore::detail {

/// The sizes of one reduction of a chunk's gradients, in bytes on one rank. The engine and `plan` both take them from
/// here. See Collector.
struct Reduction {
  int members;
  int nodes;  ///< 1 if it has one level.
  Packing packing;
  std::int64_t term;    ///< A share as a rank gives it,
  std::int64_t mean;    ///< as a sum,
  std::int64_t packed;  ///< and quantised.

  static Reduction among_shards(const PlacedChunk& placed) {
    const Chunk& chunk = placed.chunk;
    const std::int64_t given = chunk.reduces_at_commit() ? placed.weight_bytes() : placed.sum_bytes();
    return {chunk.shards,
            chunk.shard_nodes,
            chunk.shard_packing,
            chunk.shard_size * given,
            chunk.shard_size * placed.sum_bytes(),
            chunk.shard_packing.bytes(chunk.shard_size)};
  }

  static Reduction among_replicas(const PlacedChunk& placed) {
    const Chunk& chunk = placed.chunk;
    const std::int64_t share = chunk.replica_slice() * placed.sum_bytes();
    return {chunk.replicas,
            chunk.replica_nodes,
            chunk.replica_packing,
            share,
            share,
            chunk.replica_packing.bytes(chunk.replica_slice())};
  }

  /// What is exchanged inside a node, in two levels.
  [[nodiscard]] std::int64_t inside_node() const { return (members - nodes) * term; }

  [[nodiscard]] std::int64_t sent() const {
    if (nodes > 1) return inside_node() + (nodes - 1) * (packing.bits > 0 ? packed : mean);
    return (members - 1) * (packing.bits > 0 ? packed : term);
  }

  /// All that it receives, the node's means, and what it packs. A quantised all-gather of the result fits too.
  [[nodiscard]] std::int64_t staged() const {
    const std::int64_t unpacked = nodes > 1 ? inside_node() + nodes * mean : 0;
    if (packing.bits == 0) return nodes > 1 ? unpacked + (nodes - 1) * mean : sent();
    return std::max(unpacked + (2 * (nodes > 1 ? nodes : members) - 1) * packed, members * packed);
  }
};

}  // namespace zerocore::detail
