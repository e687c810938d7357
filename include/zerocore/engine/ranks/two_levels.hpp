#pragma once

#include <cstdint>
#include <vector>

#include <zerocore/engine/ranks/partition.hpp>
#include <zerocore/kernels/gradient_kernels.hpp>

namespace zerocore::detail {

/// The two all-to-alls that reduce a partition whose members are spread evenly over several nodes.
///
/// The members at the same position in each node form a *column*. Inside a node, each member receives the shares of its
/// whole column, and takes their mean. Each of those means then crosses the network once, to the share's owner.
///
/// A member keeps its column's shares in *slots*, one for each node: from the next node round to its own, which is
/// last.
class TwoLevels {
 public:
  TwoLevels(const Partition& partition, const RankSet& giving)
      : partition_(partition),
        giving_(giving),
        width_(partition.members() / partition.nodes()),
        node_(partition.own() / width_),
        position_(partition.own() % width_) {}

  /// The other givers' slots arrive in `received`, end to end in rank order.
  [[nodiscard]] Exchange inside_node(std::byte* whole, std::byte* received, std::int64_t element_bytes) const {
    Exchange exchange{.group = partition_.node_group()};
    for (int position = 0; position < width_; ++position) {
      if (position == position_) continue;
      const int peer = partition_.rank_of(member(node_, position));
      const auto send = [&](std::int64_t in_whole, std::int64_t, std::int64_t size) {
        exchange.sends.push_back({peer, whole + in_whole * element_bytes, size * element_bytes});
      };
      const auto receive = [&](std::int64_t, std::int64_t in_slots, std::int64_t size) {
        exchange.receives.push_back({peer, received + in_slots * element_bytes, size * element_bytes});
      };
      if (gives(node_, position_)) for_each_slice(position, send);
      if (!gives(node_, position)) continue;
      for_each_slice(position_, receive);
      received += slots_size() * element_bytes;
    }
    return exchange;
  }

  /// For the mean over this node, once `inside_node` has ended. It has no terms if no rank of the node gives any.
  [[nodiscard]] Terms node_terms(const std::byte* whole, const std::byte* received) const {
    Terms terms{.own = whole, .received = received, .stride = slots_size(), .divisor = width_};
    for (int position = 0; position < width_; ++position) {
      if (!gives(node_, position)) continue;
      if (position == position_) terms.own_position = terms.count;
      ++terms.count;
    }
    return terms;
  }

  /// The rows of that mean, in this rank's own slot or in all the others.
  [[nodiscard]] std::vector<Row> rows(bool own_slot) const {
    std::vector<Row> rows;
    for_each_slice(position_, [&](std::int64_t in_whole, std::int64_t in_slots, std::int64_t size) {
      if ((in_slots >= own_slot_offset()) == own_slot) rows.push_back({in_slots, size, in_whole});
    });
    return rows;
  }

  /// Sends the other slots of `means`. The means of this rank's share arrive in `received`, end to end in the order of
  /// their nodes. The place of its own node's is left alone.
  [[nodiscard]] Exchange between_nodes(std::byte* means, std::byte* received, std::int64_t element_bytes) const {
    Exchange exchange;
    for (int node = 0; node < partition_.nodes(); ++node) {
      const int peer = partition_.rank_of(member(node, position_));
      const auto add = [&](std::vector<Message>& messages, int owner, std::byte* share) {
        partition_.for_each_slice(owner, [&](std::int64_t, std::int64_t in_share, std::int64_t size) {
          messages.push_back({peer, share + in_share * element_bytes, size * element_bytes});
        });
      };
      if (node != node_ && any_gives(node_))
        add(exchange.sends, member(node, position_), means + slot_of(node) * partition_.share() * element_bytes);
      if (!any_gives(node)) continue;
      if (node != node_) add(exchange.receives, partition_.own(), received);
      received += partition_.share() * element_bytes;
    }
    return exchange;
  }

  /// How many of the first `end` nodes have a mean to give.
  [[nodiscard]] int giving_nodes(int end) const {
    int count = 0;
    for (int node = 0; node < end; ++node) count += any_gives(node) ? 1 : 0;
    return count;
  }

  [[nodiscard]] int own_node() const { return node_; }
  [[nodiscard]] std::int64_t own_slot_offset() const { return slots_size() - partition_.share(); }
  /// In elements, as the next is.
  [[nodiscard]] std::int64_t slots_size() const { return partition_.nodes() * partition_.share(); }
  [[nodiscard]] std::int64_t most_received_inside_node() const { return (width_ - 1) * slots_size(); }

 private:
  [[nodiscard]] int member(int node, int position) const { return node * width_ + position; }
  [[nodiscard]] int slot_of(int node) const { return (node - node_ - 1 + partition_.nodes()) % partition_.nodes(); }
  [[nodiscard]] bool gives(int node, int position) const {
    return partition_.includes(giving_, member(node, position));
  }

  [[nodiscard]] bool any_gives(int node) const {
    for (int position = 0; position < width_; ++position) {
      if (gives(node, position)) return true;
    }
    return false;
  }

  /// Calls `visit(offset in the whole, offset in the slots, size)` for each slice of a column's shares.
  template <class Visit>
  void for_each_slice(int position, const Visit& visit) const {
    for (int slot = 0; slot < partition_.nodes(); ++slot) {
      const int owner = member((node_ + 1 + slot) % partition_.nodes(), position);
      partition_.for_each_slice(owner, [&](std::int64_t in_whole, std::int64_t in_share, std::int64_t size) {
        visit(in_whole, slot * partition_.share() + in_share, size);
      });
    }
  }

  const Partition& partition_;
  const RankSet& giving_;
  int width_;  ///< Members on each node.
  int node_;
  int position_;
};

}  // namespace zerocore::detail
