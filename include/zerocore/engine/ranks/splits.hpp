#pragma once

#include <algorithm>
#include <numeric>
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
  ZEROCORE_DETAIL_RARE Splits(const Layout& layout, Transport& transport)
      : transport_(transport), ranks_per_node_(layout.ranks_per_node()) {
    if (transport.splits() && ranks_per_node_ > 1 && ranks_per_node_ < transport.size()) split_into_nodes();
    for (const Chunk& chunk : layout.chunks()) {
      if (2 * number_of(kinds_, chunk.holders->number, chunk.shards) < numbers_.size()) continue;
      numbers_.push_back(number(chunk, Partition::among_shards(chunk)).value_or(none));
      numbers_.push_back(number(chunk, Partition::among_replicas(chunk)).value_or(none));
    }
    taken_ = {};
  }

  /// On all ranks, once.
  ZEROCORE_DETAIL_RARE void connect() {
    for (const std::vector<int>& ranks : std::exchange(own_, {})) transport_.split(ranks);
  }

  [[nodiscard]] Partition among_shards(const Chunk& chunk) const {
    return Partition::among_shards(chunk, groups_of(Partition::among_shards(chunk), of(chunk, 0)));
  }
  [[nodiscard]] Partition among_replicas(const Chunk& chunk) const {
    return Partition::among_replicas(chunk, groups_of(Partition::among_replicas(chunk), of(chunk, 1)));
  }

 private:
  static constexpr int none = -1;

  /// NCCL gives each peer few channels in a communicator that spans nodes, too few to fill NVLink.
  void split_into_nodes() {
    const int first = transport_.rank() / ranks_per_node_ * ranks_per_node_;
    std::vector<int>& own = own_.emplace_back(to_size(std::min(ranks_per_node_, transport_.size() - first)));
    std::iota(own.begin(), own.end(), first);
    taken_.emplace_back(to_size(transport_.size()), true);
    node_group_ = static_cast<int>(own_.size());
  }

  [[nodiscard]] Groups groups_of(const Partition& ranks, std::optional<int> members) const {
    return {members, node_group_,
            ranks.rank_of(0) / ranks_per_node_ == ranks.rank_of(ranks.members() - 1) / ranks_per_node_};
  }

  [[nodiscard]] std::optional<int> of(const Chunk& chunk, std::size_t which) const {
    const int found = numbers_[2 * number_of(kinds_, chunk.holders->number, chunk.shards) + which];
    return found == none ? std::nullopt : std::optional(found);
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
  int ranks_per_node_;
  int node_group_ = 0;
  mutable Numbering kinds_;            ///< Of chunks, by rank group and shards.
  std::vector<int> numbers_;           ///< For each kind, among its shards and among its replicas.
  std::vector<RankSet> taken_;         ///< For each split.
  std::vector<std::vector<int>> own_;  ///< This rank's group in each, if it has one.
};

}  // namespace zerocore::detail
