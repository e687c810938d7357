#pragma once

#include <algorithm>
#include <limits>
#include <utility>

namespace zerocore {
namespace detail {

inline bool is_used(const ChunkInfo& chunk) { return chunk.next_use != std::numeric_limits<std::int64_t>::max(); }

inline std::vector<ChunkInfo> by_next_use(const PlacementContext& context, Memory home) {
  std::vector<ChunkInfo> chunks;
  for (const ChunkInfo& chunk : context.chunks) {
    if (chunk.home == home) chunks.push_back(chunk);
  }
  std::sort(chunks.begin(), chunks.end(), [](const ChunkInfo& a, const ChunkInfo& b) {
    return a.next_use != b.next_use ? a.next_use < b.next_use : a.index < b.index;
  });
  return chunks;
}

inline std::int64_t total_bytes(const std::vector<ChunkInfo>& chunks) {
  std::int64_t bytes = 0;
  for (const ChunkInfo& chunk : chunks) bytes += chunk.bytes;
  return bytes;
}

/// What the model leaves.
inline std::int64_t open_bytes(const PlacementContext& context) { return context.held_bytes + context.spare_bytes; }

}  // namespace detail

ZEROCORE_DETAIL_RARE_CORE AutoPlacement::AutoPlacement(const Options& options) : options_(options) {
  if (options.budget) detail::positive("AutoPlacement's budget", *options.budget);
  detail::positive("AutoPlacement's patience", options.patience);
  if (options.model_bytes < 0) {
    detail::fail<UsageError>("AutoPlacement's model_bytes is ", options.model_bytes, ", but must be at least 0");
  }
  if (!(options.headroom >= 0 && options.headroom < 1)) {
    detail::fail<UsageError>("AutoPlacement's headroom is ", options.headroom, ", but must be in [0, 1)");
  }
}

ZEROCORE_DETAIL_RARE_CORE std::optional<std::size_t> AutoPlacement::evict(const PlacementContext& context) {
  const std::vector<ChunkInfo> resident = detail::by_next_use(context, Memory::device);
  return resident.empty() ? std::nullopt : std::optional(resident.back().index);
}

ZEROCORE_DETAIL_RARE_CORE std::vector<ChunkMove> AutoPlacement::first_homes(const PlacementContext& context) {
  if (!options_.budget && options_.model_bytes == 0) return {};
  last_open_ = detail::open_bytes(context);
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
ZEROCORE_DETAIL_RARE_CORE std::vector<ChunkMove> AutoPlacement::give_way(const PlacementContext& context) {
  const std::int64_t open = detail::open_bytes(context);
  if (last_open_) largest_growth_ = std::max(largest_growth_, *std::exchange(last_open_, open) - open);
  std::vector<ChunkInfo> resident = detail::by_next_use(context, Memory::device);
  std::int64_t bytes = detail::total_bytes(resident);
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

ZEROCORE_DETAIL_RARE_CORE std::vector<ChunkMove> AutoPlacement::rebalance(const PlacementContext& context) {
  last_open_.reset();
  largest_growth_ = 0;
  std::vector<ChunkInfo> resident = detail::by_next_use(context, Memory::device);
  std::int64_t bytes = detail::total_bytes(resident);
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
  const std::vector<ChunkInfo> unsorted = std::exchange(resident, {});
  for (const bool idle : {false, true}) {  // so that the idle ones leave first
    for (const ChunkInfo& chunk : unsorted) {
      if (is_idle(chunk) == idle) resident.push_back(chunk);
    }
  }
  std::int64_t idle_bytes = 0;
  for (const ChunkInfo& chunk : resident) idle_bytes += is_idle(chunk) ? chunk.bytes : 0;
  for (const ChunkInfo& chunk : detail::by_next_use(context, Memory::host)) {
    if (bytes + chunk.bytes - (detail::is_used(chunk) ? idle_bytes : 0) > limit.aim) continue;
    for (; bytes + chunk.bytes > limit.aim; evict_last()) idle_bytes -= resident.back().bytes;
    moves.push_back({chunk.index, Memory::device});
    bytes += chunk.bytes;
  }
  asked_bytes_ = bytes;
  return moves;
}

ZEROCORE_DETAIL_RARE_CORE std::int64_t AutoPlacement::headroom(const PlacementContext& context) const {
  return options_.budget
             ? 0
             : static_cast<std::int64_t>(options_.headroom * static_cast<double>(detail::open_bytes(context)));
}

ZEROCORE_DETAIL_RARE_CORE std::int64_t AutoPlacement::room(const PlacementContext& context, std::int64_t resident_bytes,
                                                           std::int64_t margin) const {
  const std::int64_t open = detail::open_bytes(context);
  return std::min(open - margin, options_.budget.value_or(open)) - (context.held_bytes - resident_bytes);
}

ZEROCORE_DETAIL_RARE_CORE AutoPlacement::Limit AutoPlacement::find_limit(const PlacementContext& context,
                                                                         std::int64_t resident_bytes) {
  const std::int64_t now = room(context, resident_bytes, headroom(context));
  // A chunk that was asked for and is not there was refused or evicted: the free memory was not all to be had.
  recent_limits_.push_back(resident_bytes < asked_bytes_ ? std::min(now, resident_bytes) : now);
  if (std::ssize(recent_limits_) > options_.patience) recent_limits_.erase(recent_limits_.begin());
  return {std::ranges::min(recent_limits_), now + headroom(context) / 2};
}

ZEROCORE_DETAIL_RARE_CORE void AutoPlacement::count_idle_steps(const PlacementContext& context) {
  for (const ChunkInfo& chunk : context.chunks) {
    // The first homes were chosen blindly, so one step is enough to unseat a chunk that has never been used.
    if (idle_steps_.size() <= chunk.index) idle_steps_.resize(chunk.index + 1, options_.patience);
    idle_steps_[chunk.index] = detail::is_used(chunk) ? 0 : idle_steps_[chunk.index] + 1;
  }
}

}  // namespace zerocore
