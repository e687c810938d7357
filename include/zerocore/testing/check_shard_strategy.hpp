#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <zerocore/layout/layout.hpp>
#include <zerocore/sharding/shard_strategy.hpp>
#include <zerocore/testing/non_conforming.hpp>

namespace zerocore::testing {

/// On each of these numbers of ranks, the strategy must give a valid plan for each chunk of a model, and the same plan
/// whenever it is asked. This is the check for a strategy that looks at names or shapes.
template <ShardStrategy S>
void check_shard_strategy(const S& strategy, const std::vector<int>& rank_counts, const Manifest& manifest) {
  const auto plan = [&](const ShardContext& chunk) {
    const ShardPlan first = strategy.plan(chunk);
    for (int again = 0; again < 3; ++again) {
      const ShardPlan next = strategy.plan(chunk);
      detail::promise(next.stage == first.stage && next.shards == first.shards &&
                          next.parameters_per_cut == first.parameters_per_cut,
                      "the plan for a chunk of ", chunk.elements, " elements changes from one call to the next");
    }
    return first;
  };
  for (const int ranks : rank_counts) {
    try {
      static_cast<void>(detail::Layout(manifest, detail::DataType::bf16, ranks, 1 << 20, plan));
    } catch (const UsageError& error) {
      throw NonConforming(error.what());
    }
  }
}

/// The same for a made-up model, with chunks from empty to huge.
template <ShardStrategy S>
void check_shard_strategy(const S& strategy, const std::vector<int>& rank_counts = {1, 2, 3, 4, 6, 64}) {
  Manifest manifest;
  for (const std::int64_t size : {0LL, 1LL, 1000LL, 100'000LL, 10'000'000LL, 1LL << 33}) {
    const UnitId unit = manifest.add_unit(detail::text(size, " elements"));
    manifest.add(unit, {.name = detail::text(size), .shape = {size}});
    manifest.add(unit, {.name = detail::text(size, ", untrainable"), .shape = {size}, .trainable = false});
  }
  testing::check_shard_strategy(strategy, rank_counts, manifest);
}

}  // namespace zerocore::testing
