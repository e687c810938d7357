#pragma once

#include <cstdint>
#include <span>

#include <zerocore/model/manifest.hpp>

namespace zerocore {

/// What a shard strategy is told about one chunk.
struct ShardContext {
  int ranks = 1;  ///< That hold it, or the same tensor-parallel part of it.
  UnitId unit{};
  std::int64_t elements = 0;
  bool trainable = true;
  const Manifest* manifest = nullptr;  ///< For the names and shapes of the unit and the parameters.
  std::span<const ParamId> parameters{};
};

/// How one chunk is spread over the ranks.
struct ShardPlan {
  /// 0 shards nothing, 1 the optimizer state, 2 the gradient sums too, and 3 the weights too.
  int stage = 0;

  /// Each run of this many consecutive ranks holds one copy of the chunk. It must divide the number of ranks.
  /// 0 means all of them. Where only some ranks hold the chunk, its greatest common divisor with their number is used.
  int shards = 0;

  /// Each run of this many parameters is cut into equal slices, one for each shard. 0 means the whole chunk at once,
  /// which is the only choice below stage 3.
  int parameters_per_cut = 0;
};

}  // namespace zerocore
