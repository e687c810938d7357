#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include <zerocore/comm/transport.hpp>
#include <zerocore/engine/ranks/partition.hpp>

namespace zerocore::detail {

/// Numbers the groups of ranks that have collectives of their own. See Collective::group.
///
/// All ranks make the same splits in the same order, whether or not they are in them. Groups that have no rank in
/// common come from one split, so that many experts do not take as many.
class Splits {
 public:
  ZEROCORE_DETAIL_RARE Splits(const Layout& layout, Transport& transport) : transport_(transport) {
    for (const Chunk& chunk : layout.chunks()) {
      const auto [entry, is_new] = numbers_.try_emplace({chunk.holders->number, chunk.shards});
      if (is_new)
        entry->second = {number(chunk, Partition::among_shards(chunk)),
                         number(chunk, Partition::among_replicas(chunk))};
    }
    taken_ = {};
  }

  /// On all ranks, once.
  ZEROCORE_DETAIL_RARE void connect() {
    for (const std::vector<int>& ranks : std::exchange(own_, {})) transport_.split(ranks);
  }

  [[nodiscard]] Partition among_shards(const Chunk& chunk) const {
    return Partition::among_shards(chunk, of(chunk)[0]);
  }
  [[nodiscard]] Partition among_replicas(const Chunk& chunk) const {
    return Partition::among_replicas(chunk, of(chunk)[1]);
  }

 private:
  using Numbers = std::array<std::optional<int>, 2>;

  [[nodiscard]] const Numbers& of(const Chunk& chunk) const {
    return numbers_.at({chunk.holders->number, chunk.shards});
  }

  std::optional<int> number(const Chunk& chunk, const Partition& partition) {
    if (partition.members() == 1) return std::nullopt;
    if (partition.members() == transport_.size()) return 0;
    if (!transport_.splits()) return std::nullopt;
    const std::vector<int>& ranks = chunk.holders->ranks;
    const auto has_room = [&](const RankSet& taken) {
      return std::ranges::none_of(ranks, [&](int rank) { return taken[to_size(rank)]; });
    };
    const auto split = to_size(std::ranges::find_if(taken_, has_room) - taken_.begin());
    taken_.resize(std::max(taken_.size(), split + 1), RankSet(to_size(transport_.size())));
    own_.resize(taken_.size());
    for (const int rank : ranks) taken_[split][to_size(rank)] = true;
    for (int member = 0; chunk.held() && member < partition.members(); ++member)
      own_[split].push_back(partition.rank_of(member));
    return static_cast<int>(split) + 1;
  }

  Transport& transport_;
  std::map<std::pair<std::size_t, int>, Numbers> numbers_;  ///< By rank group and shards.
  std::vector<RankSet> taken_;                              ///< For each split.
  std::vector<std::vector<int>> own_;                       ///< This rank's group in each, if it has one.
};

}  // namespace zerocore::detail
