#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include <zerocore/binding/placing.hpp>
#include <zerocore/layout/reserves.hpp>
#include <zerocore/layout/step_costs.hpp>
#include <zerocore/option_checks.hpp>

namespace zerocore::detail {

/// An adaptive placement's choice follows from the free memory, which a plan does not know, unless it has a budget.
inline void choose_first_homes(std::vector<PlacedChunk>& chunks, AnyPlacement& placement, std::int64_t held_bytes) {
  std::vector<ChunkInfo> movable;
  for (std::size_t index = 0; index < chunks.size(); ++index) {
    const ChunkInfo chunk = describe_chunk(index, chunks[index]);
    if (chunk.bytes > 0 && chunk.home != Memory::disk) movable.push_back(chunk);
  }
  for (const ChunkMove& wish : placement.first_homes({movable, held_bytes, std::int64_t{1} << 61})) {
    if (wish.to != Memory::disk && std::ranges::binary_search(movable, wish.index, {}, &ChunkInfo::index))
      chunks[wish.index].residence.memory = wish.to;
  }
}

/// An all-to-all connects each pair of a node's GPUs by up to 32 channels, with about 14 MiB of buffers for each. Peers
/// on other nodes share theirs. A node is taken to have 8 GPUs unless the options say otherwise.
inline std::int64_t nccl_bytes(int ranks, int ranks_per_node) {
  const std::int64_t peers = std::min(ranks, ranks_per_node > 0 ? ranks_per_node : 8) - 1;
  return peers * 32 * (14 << 20);
}

/// The first of those that hold the most state.
inline int fullest_rank(const Layout& layout, const Formats& formats, int ranks) {
  if (layout.rank_groups().size() == 1) return std::ranges::min(layout.rank_groups().front().ranks);
  std::vector<std::int64_t> by_group(layout.rank_groups().size()), by_rank(to_size(ranks));
  for (const Chunk& chunk : layout.chunks()) {
    const ChunkFormat format = formats.of(chunk);
    by_group[chunk.holders->number] +=
        (chunk.weights_resident() ? chunk.size() : chunk.shard_size) * bytes_of(chunk.type) +
        chunk.sum_size() * bytes_of(format.sum_type) +
        chunk.shard_size * (format.master_bytes + format.moments * format.moment_bytes);
  }
  for (const RankGroup& holders : layout.rank_groups()) {
    for (const int rank : holders.ranks) by_rank[to_size(rank)] += by_group[holders.number];
  }
  return static_cast<int>(std::ranges::max_element(by_rank) - by_rank.begin());
}

ZEROCORE_DETAIL_RARE_CORE Plan make_plan(const Manifest& manifest, int ranks, const Formats& policies,
                                         const Settings& settings, const AnySharding& sharding, AnyPlacement& placement,
                                         bool accelerated) {
  positive("the number of ranks", ranks);
  check_settings(settings);
  if (policies.rules.size() != 1) check_groups(manifest, policies.rule_of_group.size());
  const Formats formats = with_average(policies, settings.average_decay.has_value());
  const auto seen_from = [&](int rank) {
    return Layout(manifest, formats.precision, ranks, most_chunk_bytes(settings, accelerated, ranks),
                  [&](const ShardContext& chunk) { return sharding.plan(chunk); }, formats.rule_of_group,
                  {.rank = rank, .ranks_per_node = settings.ranks_per_node},
                  {settings.gradient_bits, settings.weight_bits});
  };
  Layout layout = seen_from(0);
  if (const int rank = fullest_rank(layout, formats, ranks); rank != 0) layout = seen_from(rank);
  std::vector<PlacedChunk> chunks = place_chunks(layout, formats, placement, accelerated);
  const bool may_move = accelerated && placement.adapts();
  const Reserves reserves(chunks, may_move, stretch_bytes(settings), placement.page_memory_bytes());
  const MatrixSettings matrices{manifest, layout, formats, accelerated && !settings.fp32_matrices,
                                stretch_bytes(settings)};
  const MatrixNeeds needs = formats.has_matrix_rule() ? formats.plan_matrices(matrices) : MatrixNeeds{};

  const Memory device = accelerated ? Memory::device : Memory::host;
  MemoryCounter counter;
  for (const PlacedChunk& placed : chunks) counter.add(MemoryKind::weights, device, placed.whole_bytes());
  counter.add(MemoryKind::buffers, device,
              reserves.where_the_model_computes() + needs.slots * (needs.pieces + needs.matrices) + needs.scratch +
                  needs.stats);
  counter.add(MemoryKind::moments, device, needs.row_moments);
  if (may_move && placement.budget()) {
    choose_first_homes(chunks, placement,
                       counter.usage().bytes(device) + reserves.pool_bytes(layout, settings.prefetch_depth));
  }
  counter.add(MemoryKind::buffers, device, reserves.pool_bytes(layout, settings.prefetch_depth));
  const std::int64_t nccl = accelerated ? nccl_bytes(ranks, settings.ranks_per_node) : 0;
  counter.add(MemoryKind::buffers, device, nccl);

  StepCosts costs;
  costs.deferred = settings.defer_update;
  bool sums_offloaded = false, matrices_offloaded = false;
  for (const PlacedChunk& placed : chunks) {
    if (!placed.chunk.held()) continue;
    for (const ParamId param : placed.chunk.params) costs.parameters += manifest.size(param);
    for (const Array array : all_arrays)
      counter.add(kind_of[array], placed.residence.memory, placed.bytes_at_home()[array]);
    add_costs(costs, placed);
    if (!placed.residence.behind_bus() || !placed.chunk.trainable) continue;
    sums_offloaded = true;
    matrices_offloaded |= formats.rule_of(placed.chunk).on_matrices;
  }
  counter.add(MemoryKind::buffers, Memory::host,
              reserves.cast_on_host.total() + reserves.page_memory() +
                  (sums_offloaded ? reserves.gradients_on_host.total() : 0) +
                  (matrices_offloaded ? needs.slots * needs.pieces : 0));
  costs.update_after_one.sent += needs.sent;
  costs.update_after_several.sent += needs.sent;
  return {counter.usage(), 2 * costs.gathers.sent + costs.first_commits.sent + costs.update_after_one.sent, costs,
          nccl};
}

}  // namespace zerocore::detail
