#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include <zerocore/errors.hpp>
#include <zerocore/model/fields.hpp>
#include <zerocore/placement/placement_policy.hpp>

namespace zerocore {

/// Keeps as many chunks on the device as fit beside the model, and the rest on the host. It starts with all that fit,
/// and watches the free memory at every gather.
///
/// It gives way at once when memory runs short. But a move copies more than a step on the host does, so it takes room
/// back, or gives an unused chunk's room to another, only once that has paid for `patience` steps in a row.
class AutoPlacement {
 public:
  struct Options {
    /// The most bytes that the optimizer holds on the device. By default, what the model leaves free, less headroom.
    std::optional<std::int64_t> budget{};
    /// Without a budget, the share of that free memory which is left for the model to grow into.
    double headroom = 0.1;
    int patience = 8;
    /// What is left free at the start, besides the headroom. Set it if the model allocates more than the headroom at
    /// once.
    std::int64_t model_bytes = 0;
  };

  static constexpr bool needs_accelerator = true;

  AutoPlacement() : AutoPlacement(Options{}) {}
  explicit AutoPlacement(const Options& options) : options_(options) {
    if (options.budget) detail::positive("AutoPlacement's budget", *options.budget);
    detail::positive("AutoPlacement's patience", options.patience);
    if (options.model_bytes < 0) {
      throw UsageError(
          detail::text("AutoPlacement's model_bytes is ", options.model_bytes, ", but must be at least 0"));
    }
    if (!(options.headroom >= 0 && options.headroom < 1)) {
      throw UsageError(detail::text("AutoPlacement's headroom is ", options.headroom, ", but must be in [0, 1)"));
    }
  }

  [[nodiscard]] static Memory place(const ChunkInfo&) { return Memory::host; }
  [[nodiscard]] std::optional<std::int64_t> budget() const { return options_.budget; }

  /// The chunk on the device whose next use is farthest away.
  [[nodiscard]] static std::optional<std::size_t> evict(const PlacementContext& context) {
    const std::vector<ChunkInfo> resident = by_next_use(context, Memory::device);
    return resident.empty() ? std::nullopt : std::optional(resident.back().index);
  }

  std::vector<ChunkMove> first_homes(const PlacementContext& context) {
    last_open_ = open_bytes(context);
    const std::int64_t limit = room(context, 0, headroom(context) + options_.model_bytes);
    std::vector<ChunkMove> moves;
    for (const ChunkInfo& chunk : context.chunks) {
      if (asked_bytes_ + chunk.bytes > limit) continue;
      moves.push_back({chunk.index, Memory::device});
      asked_bytes_ += chunk.bytes;
    }
    return moves;
  }

  /// Until the first step has ended nothing says how far the model will grow, so it also leaves room for twice the most
  /// that the model has taken between two gathers.
  std::vector<ChunkMove> give_way(const PlacementContext& context) {
    const std::int64_t open = open_bytes(context);
    if (last_open_) largest_growth_ = std::max(largest_growth_, *std::exchange(last_open_, open) - open);
    std::vector<ChunkInfo> resident = by_next_use(context, Memory::device);
    std::int64_t bytes = total_bytes(resident);
    const std::int64_t limit = room(context, bytes, std::max(headroom(context), 2 * largest_growth_));
    std::vector<ChunkMove> moves;
    if (bytes <= limit + (last_open_ ? 0 : headroom(context) / 2)) return moves;
    for (; bytes > limit && !resident.empty(); resident.pop_back()) {
      moves.push_back({resident.back().index, Memory::host});
      bytes -= resident.back().bytes;
      asked_bytes_ -= resident.back().bytes;
    }
    return moves;
  }

  std::vector<ChunkMove> rebalance(const PlacementContext& context) {
    last_open_.reset();
    largest_growth_ = 0;
    std::vector<ChunkInfo> resident = by_next_use(context, Memory::device);
    std::int64_t bytes = total_bytes(resident);
    const Limit limit = find_limit(context, bytes);
    count_idle_steps(context);

    std::vector<ChunkMove> moves;
    const auto evict_last = [&] {
      moves.push_back({resident.back().index, Memory::host});
      bytes -= resident.back().bytes;
      resident.pop_back();
    };
    if (bytes > limit.tolerated) {
      while (bytes > limit.aim && !resident.empty()) evict_last();
    }

    const auto is_idle = [&](const ChunkInfo& chunk) { return idle_steps_[chunk.index] >= options_.patience; };
    std::ranges::stable_sort(resident, {}, is_idle);
    std::int64_t idle_bytes = 0;
    for (const ChunkInfo& chunk : resident) idle_bytes += is_idle(chunk) ? chunk.bytes : 0;
    for (const ChunkInfo& chunk : by_next_use(context, Memory::host)) {
      if (bytes + chunk.bytes - (is_used(chunk) ? idle_bytes : 0) > limit.aim) continue;
      for (; bytes + chunk.bytes > limit.aim; evict_last()) idle_bytes -= resident.back().bytes;
      moves.push_back({chunk.index, Memory::device});
      bytes += chunk.bytes;
    }
    asked_bytes_ = bytes;
    return moves;
  }

 private:
  /// For the bytes of the chunks on the device. Between the two nothing moves, so that noise causes no traffic.
  struct Limit {
    std::int64_t aim;
    std::int64_t tolerated;
  };

  static bool is_used(const ChunkInfo& chunk) { return chunk.next_use != std::numeric_limits<std::int64_t>::max(); }

  static std::vector<ChunkInfo> by_next_use(const PlacementContext& context, Memory home) {
    std::vector<ChunkInfo> chunks;
    for (const ChunkInfo& chunk : context.chunks) {
      if (chunk.home == home) chunks.push_back(chunk);
    }
    std::ranges::stable_sort(chunks, {}, &ChunkInfo::next_use);
    return chunks;
  }

  static std::int64_t total_bytes(const std::vector<ChunkInfo>& chunks) {
    std::int64_t bytes = 0;
    for (const ChunkInfo& chunk : chunks) bytes += chunk.bytes;
    return bytes;
  }

  /// What the model leaves.
  static std::int64_t open_bytes(const PlacementContext& context) { return context.held_bytes + context.spare_bytes; }

  [[nodiscard]] std::int64_t headroom(const PlacementContext& context) const {
    return options_.budget ? 0
                           : static_cast<std::int64_t>(options_.headroom * static_cast<double>(open_bytes(context)));
  }

  /// For chunks, if `margin` is to stay free.
  [[nodiscard]] std::int64_t room(const PlacementContext& context, std::int64_t resident_bytes,
                                  std::int64_t margin) const {
    const std::int64_t open = open_bytes(context);
    return std::min(open - margin, options_.budget.value_or(open)) - (context.held_bytes - resident_bytes);
  }

  Limit find_limit(const PlacementContext& context, std::int64_t resident_bytes) {
    const std::int64_t now = room(context, resident_bytes, headroom(context));
    // A chunk that was asked for and is not there was refused or evicted: the free memory was not all to be had.
    recent_limits_.push_back(resident_bytes < asked_bytes_ ? std::min(now, resident_bytes) : now);
    if (std::ssize(recent_limits_) > options_.patience) recent_limits_.pop_front();
    return {std::ranges::min(recent_limits_), now + headroom(context) / 2};
  }

  void count_idle_steps(const PlacementContext& context) {
    for (const ChunkInfo& chunk : context.chunks) {
      // The first homes were chosen blindly, so one step is enough to unseat a chunk that has never been used.
      if (idle_steps_.size() <= chunk.index) idle_steps_.resize(chunk.index + 1, options_.patience);
      idle_steps_[chunk.index] = is_used(chunk) ? 0 : idle_steps_[chunk.index] + 1;
    }
  }

  Options options_;
  std::deque<std::int64_t> recent_limits_;
  std::vector<std::int64_t> idle_steps_;
  std::int64_t asked_bytes_ = 0;
  std::optional<std::int64_t> last_open_;  ///< Only during the first step.
  std::int64_t largest_growth_ = 0;
};

static_assert(PlacementPolicy<AutoPlacement>);

}  // namespace zerocore
