#pragma once

#include <cstddef>
#include <functional>
#include <utility>
#include <vector>

#include <zerocore/layout/layout.hpp>

namespace zerocore::detail {

/// What is left of the last step under Options::defer_update. A chunk's update is local, and is made as soon as
/// anything touches its unit. Its all-gather follows when the ranks next agree on a gather of that unit, or
/// make a collective call.
class DeferredUpdates {
 public:
  DeferredUpdates(const Layout& layout, std::size_t units) : layout_(layout), updates_(units), all_gathers_(units) {}

  /// Applies the last step to some chunks of one unit.
  std::function<void(const std::vector<std::size_t>&)> update;

  void add(std::size_t chunk) {
    const std::size_t unit = layout_.chunk(chunk).unit.index();
    updates_[unit].push_back(chunk);
    all_gathers_[unit].push_back(chunk);
    empty_ = false;
  }

  [[nodiscard]] bool empty() const { return empty_; }
  [[nodiscard]] bool owes_update(UnitId unit) const { return !updates_[unit.index()].empty(); }
  /// This is the same on all ranks.
  [[nodiscard]] bool owes_all_gather(UnitId unit) const { return !all_gathers_[unit.index()].empty(); }

  void catch_up(UnitId unit) {
    if (owes_update(unit)) update(std::exchange(updates_[unit.index()], {}));
  }

  void catch_up() {
    for (std::size_t unit = 0; !empty_ && unit < updates_.size(); ++unit) catch_up(UnitId(unit));
  }

  /// Makes a unit's update, and calls `all_gather(chunk)` for the chunks that the other ranks have yet to see.
  template <class AllGather>
  void clear(UnitId unit, const AllGather& all_gather) {
    if (!owes_all_gather(unit)) return;
    catch_up(unit);
    for (const std::size_t chunk : std::exchange(all_gathers_[unit.index()], {})) all_gather(chunk);
  }

  template <class AllGather>
  void clear(const AllGather& all_gather) {
    for (std::size_t unit = 0; !empty_ && unit < updates_.size(); ++unit) clear(UnitId(unit), all_gather);
    empty_ = true;
  }

 private:
  const Layout& layout_;
  std::vector<std::vector<std::size_t>> updates_;  ///< For each unit, chunks.
  std::vector<std::vector<std::size_t>> all_gathers_;
  bool empty_ = true;
};

}  // namespace zerocore::detail
