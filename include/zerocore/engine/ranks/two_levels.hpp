#pragma once

#include <cstdint>
#include <vector>

#include <zerocore/engine/ranks/partition.hpp>
#include <zerocore/kernels/gradient_kernels.hpp>

namespace zerocore::detail {

/// The order and the divisor of a mean over `count` givers, of which some may give nothing.
template <class Gives>
Terms terms_of(int count, int own, const Gives& gives) {
  Terms terms{.divisor = count};
  for (int giver = 0; giver < count; ++giver) {
    if (!gives(giver)) continue;
    if (giver == own) terms.own_position = terms.count;
    ++terms.count;
  }
  return terms;
}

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
    Terms terms = terms_of(width_, position_, [&](int position) { return gives(node_, position); });
    terms.own = whole;
    terms.received = received;
    terms.stride = slots_size();
    return terms;
  }

  /// The rows of that mean, in the slots.
  [[nodiscard]] std::vector<Row> rows() const {
    std::vector<Row> rows;
    for_each_slice(position_, [&](std::int64_t in_whole, std::int64_t in_slots, std::int64_t size) {
      rows.push_back({in_slots, size, in_whole});
    });
    return rows;
  }

  /// Sends the other slots of `means`. The other nodes' means of this rank's share arrive in `received`, end to end in
  /// the order of their nodes.
  [[nodiscard]] Exchange between_nodes(std::byte* means, std::byte* received, std::int64_t element_bytes) const {
    Exchange exchange;
    for (int node = 0; node < partition_.nodes(); ++node) {
      if (node == node_) continue;
      const int peer = partition_.rank_of(member(node, position_));
      const auto add = [&](std::vector<Message>& messages, int owner, std::byte* share) {
        partition_.for_each_slice(owner, [&](std::int64_t, std::int64_t in_share, std::int64_t size) {
          messages.push_back({peer, share + in_share * element_bytes, size * element_bytes});
        });
      };
      if (any_gives(node_))
        add(exchange.sends, member(node, position_), means + slot_of(node) * partition_.share() * element_bytes);
      if (!any_gives(node)) continue;
      add(exchange.receives, partition_.own(), received);
      received += partition_.share() * element_bytes;
    }
    return exchange;
  }

  /// For the mean over the nodes, once `between_nodes` has ended.
  [[nodiscard]] Terms all_terms(const std::byte* means, const std::byte* received, std::int64_t element_bytes) const {
    Terms terms = terms_of(partition_.nodes(), node_, [&](int node) { return any_gives(node); });
    terms.own = means + slot_of(node_) * partition_.share() * element_bytes;
    terms.own_is_share = true;
    terms.received = received;
    terms.stride = partition_.share();
    return terms;
  }

  /// The member whose share lies in a slot of this rank's column.
  [[nodiscard]] int owner_of(int slot) const { return owner_of(slot, position_); }

 private:
  [[nodiscard]] std::int64_t slots_size() const { return partition_.nodes() * partition_.share(); }
  [[nodiscard]] int owner_of(int slot, int position) const {
    return member((node_ + 1 + slot) % partition_.nodes(), position);
  }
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
      partition_.for_each_slice(owner_of(slot, position),
                                [&](std::int64_t in_whole, std::int64_t in_share, std::int64_t size) {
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
