#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/model/ids.hpp>

namespace zerocore::detail {

/// Guesses which units will be gathered next, from the order of the last step that gathered any.
class UseOrder {
 public:
  explicit UseOrder(std::size_t units) : longest_(65536 + 64 * units), positions_(units) {}

  void use(UnitId unit) {
    if (current_.size() < longest_) current_.push_back(unit);
    if (const std::vector<std::size_t>& at = positions_[unit.index()]; !at.empty()) next_ = following(at) + 1;
  }

  void end_step() {
    next_ = 0;
    if (current_.empty()) return;
    for (const UnitId unit : last_) positions_[unit.index()].clear();
    std::swap(last_, current_);
    current_.clear();
    for (std::size_t i = 0; i < last_.size(); ++i) positions_[last_[i].index()].push_back(i);
  }

  [[nodiscard]] bool is_at_start() const { return current_.empty(); }

  /// It never looks past the end of the step, where weights change.
  [[nodiscard]] std::span<const UnitId> upcoming(std::size_t most) const {
    return std::span(last_).subspan(next_, std::min(most, last_.size() - next_));
  }

  /// See ChunkInfo::next_use.
  [[nodiscard]] std::int64_t gathers_until(UnitId unit) const {
    const std::vector<std::size_t>& at = positions_[unit.index()];
    if (at.empty()) return std::numeric_limits<std::int64_t>::max();
    return static_cast<std::int64_t>((following(at) + last_.size() - next_) % last_.size());
  }

 private:
  /// The first of these positions that is still to come, or else the first of all.
  [[nodiscard]] std::size_t following(const std::vector<std::size_t>& positions) const {
    const auto found = std::ranges::lower_bound(positions, next_);
    return found == positions.end() ? positions.front() : *found;
  }

  std::size_t longest_;  ///< Bounds the record of a program that only ever evaluates.
  std::vector<UnitId> last_;
  std::vector<UnitId> current_;
  std::vector<std::vector<std::size_t>> positions_;  ///< Of each unit, in `last_`.
  std::size_t next_ = 0;
};

}  // namespace zerocore::detail
