#pragma once

#include <zerocore/model/fields.hpp>
#include <zerocore/sharding/shard_strategy.hpp>

namespace zerocore {

/// Shards within each group of consecutive ranks, such as one machine's, and replicates across the groups. Gathers and
/// commits stay within a group, and the groups meet once, at the step.
class HybridShard {
 public:
  explicit HybridShard(int group_size, int stage = 3)
      : plan_{.stage = stage, .shards = detail::positive("HybridShard's group size", group_size)} {}

  [[nodiscard]] ShardPlan plan(const ShardContext&) const { return plan_; }

 private:
  ShardPlan plan_;
};

static_assert(ShardStrategy<HybridShard>);

}  // namespace zerocore
