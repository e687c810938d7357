#pragma once

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include <zerocore/model/ids.hpp>

namespace zerocore::detail::libtorch {

using Units = std::vector<UnitId>;

/// Knows which units were gathered when an autograd node was made, and so whose weights it may have saved. LibTorch
/// numbers each thread's nodes in order, so it is enough to keep ranges of numbers.
class NodeUnits {
 public:
  /// While it lives, the nodes that this thread makes belong to these units, and to those of the scopes around it.
  class Scope {
   public:
    Scope(NodeUnits& nodes, const Units& units) : nodes_(nodes) {
      const std::scoped_lock lock(nodes_.mutex_);
      outer_ = nodes_.end_range();
      units_ = outer_;
      for (const UnitId unit : units) {
        if (std::ranges::count(units_, unit) == 0) units_.push_back(unit);
      }
      nodes_.begin_range(units_);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    ~Scope() {
      const std::scoped_lock lock(nodes_.mutex_);
      nodes_.end_range();
      nodes_.begin_range(outer_);
    }

    [[nodiscard]] const Units& units() const { return units_; }

   private:
    NodeUnits& nodes_;
    Units outer_;
    Units units_;
  };

  [[nodiscard]] Units of(std::uint64_t thread, std::uint64_t node) {
    const std::scoped_lock lock(mutex_);
    if (const auto open = open_.find(thread); open != open_.end() && open->second.begin <= node)
      return open->second.units;
    for (const Ranges* ranges : {&recent_, &older_}) {
      const auto range = ranges->upper_bound({thread, node});
      if (range != ranges->end() && range->first.first == thread && range->second.begin <= node)
        return range->second.units;
    }
    return {};
  }

  /// For when no graph that exists can be differentiated any more.
  void clear() {
    const std::scoped_lock lock(mutex_);
    recent_.clear();
    older_.clear();
  }

 private:
  /// A module whose weights never change is never cleared, so only this many ranges are sure to be kept.
  static constexpr std::size_t most_ranges = 1 << 16;

  struct Range {
    std::uint64_t begin;
    Units units;
  };
  using Ranges = std::map<std::pair<std::uint64_t, std::uint64_t>, Range>;  ///< By thread and end.

  void begin_range(const Units& units) {
    if (!units.empty()) open_[at::RecordFunction::currentThreadId()] = {at::sequence_number::peek(), units};
  }

  Units end_range() {
    const auto open = open_.extract(at::RecordFunction::currentThreadId());
    if (!open) return {};
    if (const std::uint64_t end = at::sequence_number::peek(); end > open.mapped().begin) {
      if (recent_.size() == most_ranges) older_ = std::exchange(recent_, {});
      recent_[{open.key(), end}] = open.mapped();
    }
    return open.mapped().units;
  }

  std::mutex mutex_;
  std::map<std::uint64_t, Range> open_;  ///< By thread.
  Ranges recent_;
  Ranges older_;
};

}  // namespace zerocore::detail::libtorch
