#pragma once

#include <concepts>

#include <zerocore/layout/shard_plan.hpp>

namespace zerocore {

/// Decides, for each chunk, what is sharded and which elements a rank owns. All ranks must get the same answers.
template <class S>
concept ShardStrategy = requires(const S& strategy, const ShardContext& chunk) {
  { strategy.plan(chunk) } -> std::same_as<ShardPlan>;
};

}  // namespace zerocore
