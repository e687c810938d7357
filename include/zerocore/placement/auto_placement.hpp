#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include <zerocore/errors.hpp>
#include <zerocore/model/fields.hpp>
#include <zerocore/placement/placement_policy.hpp>

namespace zerocore {

/// Keeps as many chunks on the device as fit beside the model, and the rest on the host. Unless it is told how much
/// room the model needs, all start on the host, and the first step shows that.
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
    /// The most that the model allocates in a step, if that is known. Chunks then start on the device, in the room
    /// that this and the headroom leave.
    std::int64_t model_bytes = 0;
  };

  static constexpr bool needs_accelerator = true;

  AutoPlacement() : AutoPlacement(Options{}) {}
  explicit AutoPlacement(const Options& options);

  [[nodiscard]] static Memory place(const ChunkInfo&) { return Memory::host; }
  [[nodiscard]] std::optional<std::int64_t> budget() const { return options_.budget; }

  /// The chunk on the device whose next use is farthest away.
  [[nodiscard]] static std::optional<std::size_t> evict(const PlacementContext& context);
  std::vector<ChunkMove> first_homes(const PlacementContext& context);
  std::vector<ChunkMove> give_way(const PlacementContext& context);
  std::vector<ChunkMove> rebalance(const PlacementContext& context);

 private:
  /// For the bytes of the chunks on the device. Between the two nothing moves, so that noise causes no traffic.
  struct Limit {
    std::int64_t aim;
    std::int64_t tolerated;
  };

  [[nodiscard]] std::int64_t headroom(const PlacementContext& context) const;
  /// For chunks, if `margin` is to stay free.
  [[nodiscard]] std::int64_t room(const PlacementContext& context, std::int64_t resident_bytes,
                                  std::int64_t margin) const;
  Limit find_limit(const PlacementContext& context, std::int64_t resident_bytes);
  void count_idle_steps(const PlacementContext& context);

  Options options_;
  std::vector<std::int64_t> recent_limits_;
  std::vector<std::int64_t> idle_steps_;
  std::int64_t asked_bytes_ = 0;
  std::optional<std::int64_t> last_open_;  ///< Only during the first step.
  std::int64_t largest_growth_ = 0;
};

static_assert(PlacementPolicy<AutoPlacement>);

}  // namespace zerocore

#if defined(ZEROCORE_DETAIL_DEFINES_CORE)
#include <zerocore/placement/auto_placement.ipp>
#endif
