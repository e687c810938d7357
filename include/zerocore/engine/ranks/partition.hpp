#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include <zerocore/comm/communicator.hpp>
#include <zerocore/layout/layout.hpp>

namespace zerocore::detail {

/// For each rank, whether it takes part. Empty stands for all of them.
using RankSet = std::vector<bool>;

/// The communicator's groups for some ranks. See Collective::group.
struct Groups {
  std::optional<int> members{};  ///< For their collectives, if they have any.
  int node = 0;                  ///< For messages that stay in this rank's node.
  bool in_one_node = false;      ///< Whether all of theirs do.
};

/// An array that is divided among some ranks, from the view of one of them. It builds the two collectives that the
/// engine has: `gather`, and `scatter`, after which the owner of each share sums what it has received.
class Partition {
 public:
  /// A chunk, among the ranks that hold one copy of it.
  static Partition among_shards(const Chunk& chunk, const Groups& groups = {}) {
    return {chunk,
            groups,
            chunk.shard_nodes,
            chunk.own_replica() * chunk.shards,
            1,
            chunk.shards,
            chunk.own_shard(),
            chunk.stripes,
            chunk.shard_size,
            chunk.size()};
  }

  /// A shard, among the ranks that hold it.
  static Partition among_replicas(const Chunk& chunk, const Groups& groups = {}) {
    const std::int64_t slice = chunk.replica_slice();
    return {chunk,        groups,          chunk.replica_nodes, chunk.own_shard(),
            chunk.shards, chunk.replicas,  chunk.own_replica(), {{0, 0, slice}},
            slice,        chunk.shard_size};
  }

  /// The same ranks, with quantised shares that lie end to end. Its elements are bytes.
  [[nodiscard]] Partition packed(Packing packing) const {
    Partition result = *this;
    result.share_ = packing.bytes(share_);
    result.total_ = result.share_ * members_;
    result.stripes_ = {{0, 0, result.share_}};
    return result;
  }

  /// Nothing unless these ranks have collectives, and the shares lie end to end.
  [[nodiscard]] std::optional<Collective> collective(Collective::Kind kind, std::byte* whole, std::byte* own_share,
                                                     std::int64_t element_bytes) const {
    if (!has_collectives() || share_ == 0) return std::nullopt;
    return Collective{kind, whole, own_share, share_ * element_bytes, *groups_.members, members_};
  }

  [[nodiscard]] bool has_collectives() const { return groups_.members && contiguous(); }
  /// More than 1 if it is reduced in two levels.
  [[nodiscard]] int nodes() const { return nodes_; }
  [[nodiscard]] int node_group() const { return groups_.node; }
  [[nodiscard]] int members() const { return members_; }
  [[nodiscard]] int own() const { return own_; }
  [[nodiscard]] int rank_of(int member) const {
    return holders_->rank_of(holders_->own_part(), first_ + member * stride_);
  }
  [[nodiscard]] bool includes(const RankSet& set, int member) const {
    return set.empty() || set[to_size(rank_of(member))];
  }
  [[nodiscard]] bool includes_any(const RankSet& set) const {
    for (int member = 0; member < members_; ++member) {
      if (includes(set, member)) return true;
    }
    return false;
  }

  /// The room that one member's share takes.
  [[nodiscard]] std::int64_t share() const { return share_; }
  [[nodiscard]] std::int64_t total() const { return total_; }
  /// Where this rank's share starts in the whole, if it is in one piece.
  [[nodiscard]] std::int64_t own_offset() const { return std::min(own_ * share_, total_); }
  [[nodiscard]] bool contiguous() const { return stripes_.size() == 1; }

  /// Calls `visit(offset in the whole, offset in the share, size)` for each slice of a member's share.
  template <class Visit>
  void for_each_slice(int member, const Visit& visit) const {
    for (const Stripe& stripe : stripes_) {
      const std::int64_t begin = stripe.in_chunk + member * stripe.slice;
      if (const std::int64_t size = std::min(stripe.slice, total_ - begin); size > 0)
        visit(begin, stripe.in_shard, size);
    }
  }

  /// Sends this rank's share to those that want the whole, and receives theirs if this rank does.
  [[nodiscard]] Exchange gather(std::byte* whole, std::byte* own_share, std::int64_t element_bytes,
                                const RankSet& wanting) const {
    Exchange exchange{.group = groups_.in_one_node ? groups_.node : 0};
    for (int member = 0; member < members_; ++member) {
      if (member == own_) continue;
      if (includes(wanting, member)) add_share(exchange.sends, member, own_share, element_bytes);
      if (includes(wanting, own_)) add_slices(exchange.receives, member, whole, element_bytes);
    }
    bool by_all = share_ * members_ == total_;
    for (int member = 0; member < members_; ++member) by_all = by_all && includes(wanting, member);
    if (by_all) exchange.collective = collective(Collective::Kind::all_gather, whole, own_share, element_bytes);
    return exchange;
  }

  /// Sends each member its share of `whole` if this rank gives one. The other givers' arrive in `received`, end to
  /// end in rank order.
  [[nodiscard]] Exchange scatter(std::byte* whole, std::byte* received, std::int64_t element_bytes,
                                 const RankSet& giving) const {
    Exchange exchange{.group = groups_.in_one_node ? groups_.node : 0};
    for (int member = 0; member < members_; ++member) {
      if (member == own_) continue;
      if (includes(giving, own_)) add_slices(exchange.sends, member, whole, element_bytes);
      if (!includes(giving, member)) continue;
      add_share(exchange.receives, member, received, element_bytes);
      received += share_ * element_bytes;
    }
    return exchange;
  }

 private:
  Partition(const Chunk& chunk, const Groups& groups, int nodes, int first, int stride, int members, int own,
            std::vector<Stripe> stripes, std::int64_t share, std::int64_t total)
      : holders_(chunk.holders),
        groups_(groups),
        nodes_(nodes),
        first_(first),
        stride_(stride),
        members_(members),
        own_(own),
        stripes_(std::move(stripes)),
        share_(share),
        total_(total) {}

  /// This rank's share, held by itself.
  void add_share(std::vector<Message>& messages, int member, std::byte* share, std::int64_t element_bytes) const {
    for_each_slice(own_, [&](std::int64_t, std::int64_t in_share, std::int64_t size) {
      messages.push_back({rank_of(member), share + in_share * element_bytes, size * element_bytes});
    });
  }

  /// A member's share, where it lies in the whole.
  void add_slices(std::vector<Message>& messages, int member, std::byte* whole, std::int64_t element_bytes) const {
    for_each_slice(member, [&](std::int64_t in_whole, std::int64_t, std::int64_t size) {
      messages.push_back({rank_of(member), whole + in_whole * element_bytes, size * element_bytes});
    });
  }

  const RankGroup* holders_;
  Groups groups_;
  int nodes_;
  int first_;  ///< Among the members of the rank group's part.
  int stride_;
  int members_;
  int own_;
  std::vector<Stripe> stripes_;
  std::int64_t share_;
  std::int64_t total_;
};

}  // namespace zerocore::detail
