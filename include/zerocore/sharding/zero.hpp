#pragma once

#include <zerocore/sharding/shard_strategy.hpp>

namespace zerocore {

/// Plain data parallelism: every rank holds everything, and gradients are reduced once, at the step.
struct Replicated {
  [[nodiscard]] static ShardPlan plan(const ShardContext&) { return {.stage = 0}; }
};

/// Shards masters and moments. Gradient sums stay whole, and are reduced once, at the step.
struct Zero1 {
  [[nodiscard]] static ShardPlan plan(const ShardContext&) { return {.stage = 1}; }
};

/// Also shards gradient sums, so each commit is reduced.
struct Zero2 {
  [[nodiscard]] static ShardPlan plan(const ShardContext&) { return {.stage = 2}; }
};

/// Also shards weights, so each gather communicates.
struct Zero3 {
  [[nodiscard]] static ShardPlan plan(const ShardContext&) { return {.stage = 3}; }
};

/// One of the four above, chosen at run time, as from a command line.
class ZeroStage {
 public:
  explicit ZeroStage(int stage) : stage_(stage) {}

  [[nodiscard]] ShardPlan plan(const ShardContext&) const { return {.stage = stage_}; }

 private:
  int stage_;
};

static_assert(ShardStrategy<Replicated> && ShardStrategy<Zero1> && ShardStrategy<Zero2> && ShardStrategy<Zero3> &&
              ShardStrategy<ZeroStage>);

}  // namespace zerocore
