#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include <zerocore/engine/flow/use_order.hpp>
#include <zerocore/engine/state/deferred_updates.hpp>
#include <zerocore/engine/state/shards.hpp>
#include <zerocore/engine/state/step_state.hpp>

namespace zerocore::detail {

/// Asks an adaptive placement policy what to move, and moves it.
class Mover {
 public:
  Mover(Context& context, Shards& shards, DeferredUpdates& deferred, const UseOrder& order, StepState& step)
      : context_(context),
        shards_(shards),
        deferred_(deferred),
        order_(order),
        step_(step),
        adapts_(context.streams.accelerated() && context.policies.placement->adapts()) {}

  /// Allocates every chunk's first home.
  ZEROCORE_DETAIL_RARE void settle() {
    sample_free_memory();
    const std::vector<ChunkInfo> chunks = movable();
    for (const ChunkMove& wish : adapts_ ? context_.policies.placement->first_homes(describe(chunks)) : Moves()) {
      try {
        if (may_move(wish, chunks)) shards_.allocate_homes(wish.index, wish.to);
      } catch (const OutOfMemory&) {
        continue;  // `place` has chosen another home.
      }
    }
    for (std::size_t index = 0; index < shards_.size(); ++index) {
      try {
        if (!shards_[index].home.sum) shards_.allocate_homes(index, shards_[index].residence.memory);
      } catch (const OutOfMemory&) {
        if (!adapts_ || shards_[index].residence.memory != Memory::host) throw;
        shards_.allocate_homes(index, Memory::device);  // The host may be the smaller of the two.
      }
    }
    take_arena();
    start_step();
  }

  void take_arena() {
    if (context_.streams.accelerated()) context_.pool.take_arena(pool_reserve_);
  }

  /// Lets the policy react before the model runs out of memory, if that has taken more than ever in the last step.
  void give_way() {
    sample_free_memory();
    if (!is_active() || least_open_ >= answered_) return;
    answered_ = least_open_;
    const std::vector<ChunkInfo> chunks = movable();
    move_all(ask(&AnyPlacement::give_way, chunks, "give_way()"), Memory::host, chunks);
  }

  /// The model's own memory shows only in what it leaves free, so that is looked at whenever it calls.
  void sample_free_memory() {
    if (is_active()) least_open_ = std::min(least_open_, context_.streams.free_bytes() + held_bytes());
  }

  /// A backward pass begins with the model at its largest. Until one has, nothing shows how much room is left.
  void sample_in_pass() {
    has_seen_a_pass_ = true;
    sample_free_memory();
  }

  /// Sends one chunk to the host, and says whether there was one to send.
  ZEROCORE_DETAIL_RARE bool evict() {
    if (!is_active()) return false;
    sample_free_memory();
    const std::vector<ChunkInfo> chunks = movable();
    const auto victim = context_.policies.placement->evict(describe(chunks));
    return victim && move({*victim, Memory::host}, chunks);
  }

  /// Between steps. The step before it stands, so a policy that throws is held against the next one.
  ZEROCORE_DETAIL_RARE void rebalance() {
    if (!adapts_ || !has_seen_a_pass_) return;
    sample_free_memory();
    const std::vector<ChunkInfo> chunks = movable();
    const Moves moves = ask(&AnyPlacement::rebalance, chunks, "rebalance() after the last step");
    for (const Memory to : {Memory::host, Memory::device}) move_all(moves, to, chunks);  // making room goes first
    start_step();
  }

 private:
  using Moves = std::vector<ChunkMove>;

  [[nodiscard]] bool is_active() const { return adapts_ && !context_.life.is_asleep(); }

  void start_step() { answered_ = std::exchange(least_open_, std::numeric_limits<std::int64_t>::max()); }

  ZEROCORE_DETAIL_RARE Moves ask(Moves (AnyPlacement::*hook)(const PlacementContext&),
                                 const std::vector<ChunkInfo>& chunks, const char* name) {
    try {
      return (*context_.policies.placement.*hook)(describe(chunks));
    } catch (...) {
      step_.refusal = text("the placement of rank ", context_.peers.rank(), " failed in ", name, ": ", current_error());
      return {};
    }
  }

  void move_all(const Moves& moves, Memory to, const std::vector<ChunkInfo>& chunks) {
    for (const ChunkMove& wish : moves) {
      if (wish.to == to) move(wish, chunks);
    }
  }

  [[nodiscard]] bool may_move(const ChunkMove& wish, const std::vector<ChunkInfo>& movable) const {
    return std::ranges::binary_search(movable, wish.index, {}, &ChunkInfo::index) && wish.to != Memory::disk &&
           wish.to != shards_[wish.index].residence.memory;
  }

  [[nodiscard]] ZEROCORE_DETAIL_RARE std::vector<ChunkInfo> movable() const {
    std::vector<ChunkInfo> chunks;
    for (std::size_t index = 0; index < shards_.size(); ++index) {
      ChunkInfo chunk = describe_chunk(index, shards_[index]);
      chunk.next_use = order_.gathers_until(chunk.unit);
      if (chunk.bytes > 0 && chunk.home != Memory::disk && !step_.sums[index].lent) chunks.push_back(chunk);
    }
    return chunks;
  }

  [[nodiscard]] std::int64_t held_bytes() const { return context_.allocator.usage().bytes(Memory::device); }

  /// The pool's arena counts as held even before it is taken: a prefetch evicts nothing, so it would never get room.
  [[nodiscard]] PlacementContext describe(const std::vector<ChunkInfo>& chunks) const {
    const std::int64_t held = held_bytes() + std::max<std::int64_t>(pool_reserve_ - context_.pool.bytes(), 0);
    return {chunks, held, least_open_ - held};
  }

  ZEROCORE_DETAIL_RARE bool move(const ChunkMove& wish, const std::vector<ChunkInfo>& movable) {
    if (!may_move(wish, movable)) return false;
    deferred_.catch_up(shards_[wish.index].chunk.unit);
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
  DeferredUpdates& deferred_;
  const UseOrder& order_;
  StepState& step_;
  bool adapts_;
  bool has_seen_a_pass_ = false;
  std::int64_t pool_reserve_ = shards_.reserves().pool_bytes(context_.layout, context_.settings.prefetch_depth);
  /// The least, in this step, of the device's memory that was free or the optimizer's own.
  std::int64_t least_open_ = std::numeric_limits<std::int64_t>::max();
  std::int64_t answered_ = 0;  ///< The least of that which the policy has heard of, in this step or the last.
};

}  // namespace zerocore::detail
