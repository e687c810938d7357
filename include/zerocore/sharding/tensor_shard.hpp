#pragma once

#include <zerocore/sharding/shard_strategy.hpp>

namespace zerocore {

/// Stage 3, with an equal slice of every tensor on every rank. Work then stays balanced when only some parameters have
/// gradients. Each slice is padded to 128 elements, which is costly for small tensors on many ranks.
struct TensorShard {
  [[nodiscard]] static ShardPlan plan(const ShardContext&) { return {.stage = 3, .parameters_per_cut = 1}; }
};

static_assert(ShardStrategy<TensorShard>);

}  // namespace zerocore
