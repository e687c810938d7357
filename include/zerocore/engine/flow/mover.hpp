#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include <zerocore/engine/flow/use_order.hpp>
#include <zerocore/engine/state/shards.hpp>
#include <zerocore/engine/state/step_state.hpp>

namespace zerocore::detail {

/// Asks an adaptive placement policy what to move, and moves it.
class Mover {
 public:
  Mover(Context& context, Shards& shards, const UseOrder& order, StepState& step)
      : context_(context),
        shards_(shards),
        order_(order),
        step_(step),
        adapts_(context.queues.accelerated() && context.policies.placement->adapts()) {}

  /// The model's own memory shows only in what it leaves free, so that is looked at whenever it calls.
  void sample_free_memory() {
    if (adapts_) least_open_ = std::min(least_open_, context_.queues.free_bytes() + held_bytes());
  }

  /// Sends one chunk to the host, and says whether there was one to send.
  ZEROCORE_DETAIL_RARE bool evict() {
    if (!adapts_) return false;
    sample_free_memory();
    const std::vector<ChunkInfo> chunks = movable();
    const auto victim = context_.policies.placement->evict(describe(chunks));
    return victim && move({*victim, Memory::host}, chunks);
  }

  /// Between steps. The step before it stands, so a policy that throws is held against the next one.
  ZEROCORE_DETAIL_RARE void rebalance() {
    if (!adapts_) return;
    sample_free_memory();
    const std::vector<ChunkInfo> chunks = movable();
    std::vector<ChunkMove> moves;
    try {
      moves = context_.policies.placement->rebalance(describe(chunks));
    } catch (...) {
      step_.objection = text("the placement of rank ", context_.peers.rank(),
                             " failed in rebalance() after the last step: ", current_error());
    }
    for (const Memory to : {Memory::host, Memory::device}) {  // those that make room go first
      for (const ChunkMove& wish : moves) {
        if (wish.to == to) move(wish, chunks);
      }
    }
    least_open_ = std::numeric_limits<std::int64_t>::max();
  }

 private:
  [[nodiscard]] ZEROCORE_DETAIL_RARE std::vector<ChunkInfo> movable() const {
    std::vector<ChunkInfo> chunks;
    for (std::size_t index = 0; index < shards_.size(); ++index) {
      ChunkInfo chunk = shards_.info(index);
      chunk.next_use = order_.gathers_until(chunk.unit);
      if (chunk.bytes > 0 && !step_.sums[index].lent) chunks.push_back(chunk);
    }
    return chunks;
  }

  [[nodiscard]] std::int64_t held_bytes() const { return context_.allocator.usage().bytes(Memory::device); }

  /// Room for prefetching counts as held even before it is used: a prefetch evicts nothing, so it would never get any.
  [[nodiscard]] PlacementContext describe(const std::vector<ChunkInfo>& chunks) const {
    const std::int64_t held = held_bytes() + std::max<std::int64_t>(pool_reserve_ - context_.pool.bytes(), 0);
    return {chunks, held, least_open_ - held};
  }

  ZEROCORE_DETAIL_RARE bool move(const ChunkMove& wish, const std::vector<ChunkInfo>& movable) {
    if (!std::ranges::binary_search(movable, wish.index, {}, &ChunkInfo::index)) return false;
    if (shards_[wish.index].home.memory == wish.to) return false;
    context_.transfers.finish_all();
    try {
      shards_.move(wish.index, wish.to, step_.sums[wish.index].filled);
    } catch (const OutOfMemory&) {
      return false;  // A placement is advice: the chunk works as well where it is.
    }
    return true;
  }

  Context& context_;
  Shards& shards_;
  const UseOrder& order_;
  StepState& step_;
  bool adapts_;
  std::int64_t pool_reserve_ = round_up(usual_loans(context_.layout, context_.settings.prefetch_depth),
                                        std::max<std::int64_t>(SlabSizes::of(context_.layout).first, 1));
  /// The least, in this step, of the device's memory that was free or the optimizer's own.
  std::int64_t least_open_ = std::numeric_limits<std::int64_t>::max();
};

}  // namespace zerocore::detail
