#pragma once

#include <cstdint>

#include <zerocore/sharding/shard_strategy.hpp>

/// A shard strategy that is stage 3 for large chunks only. Small ones, such as a unit of norms and biases, keep their
/// weights on every rank: they take little memory, and a message for each would cost more than it saves.
struct KeepSmallWhole {
  std::int64_t fewest_sharded = 100'000;

  [[nodiscard]] zerocore::ShardPlan plan(const zerocore::ShardContext& chunk) const {
    return {.stage = chunk.elements < fewest_sharded ? 1 : 3};
  }
};

static_assert(zerocore::ShardStrategy<KeepSmallWhole>);
