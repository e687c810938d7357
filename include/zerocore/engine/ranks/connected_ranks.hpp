#pragma once

#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include <zerocore/engine/ranks/peers.hpp>
#include <zerocore/layout/layout.hpp>

namespace zerocore::detail {

/// The ranks that agree with this one on its gathers and commits: those that it shares a sharded unit with, directly or
/// through others. A pipeline's stages are not connected, so none waits for another before the step.
///
/// As a Transport, it numbers them from 0.
class ConnectedRanks final : public Transport {
 public:
  ZEROCORE_DETAIL_RARE ConnectedRanks(Peers& all, Transport& transport, const Manifest& manifest, const Layout& layout,
                                      bool deferring)
      : transport_(transport),
        ranks_(find_ranks(all, manifest, layout, deferring)),
        position_(static_cast<int>(std::ranges::find(ranks_, all.rank()) - ranks_.begin())),
        peers_(all, *this) {}

  [[nodiscard]] Peers& peers() { return peers_; }
  [[nodiscard]] bool has_all_ranks() const { return size() == transport_.size(); }
  /// Among all ranks.
  [[nodiscard]] int rank_at(std::size_t position) const { return ranks_[position]; }

  [[nodiscard]] int rank() const override { return position_; }
  [[nodiscard]] int size() const override { return static_cast<int>(ranks_.size()); }
  [[nodiscard]] bool progresses_in_background() const override { return transport_.progresses_in_background(); }

  std::unique_ptr<Transfer> start(const Exchange& exchange, Owners owners) override {
    if (has_all_ranks()) return transport_.start(exchange, std::move(owners));
    Exchange renumbered = exchange;
    for (std::vector<Message>* messages : {&renumbered.sends, &renumbered.receives}) {
      for (Message& message : *messages) message.peer = rank_at(to_size(message.peer));
    }
    return transport_.start(renumbered, std::move(owners));
  }

 private:
  static std::vector<int> find_ranks(const Peers& all, const Manifest& manifest, const Layout& layout, bool deferring) {
    std::vector<int> leaders(to_size(all.size()));
    std::iota(leaders.begin(), leaders.end(), 0);
    const auto is_plain = [&](const auto& holders) { return holders.members() == all.size(); };
    if (std::ranges::all_of(layout.rank_groups(), is_plain)) return leaders;

    const auto leader_of = [&](int rank) -> int& {
      while (leaders[to_size(rank)] != rank) rank = leaders[to_size(rank)] = leaders[to_size(leaders[to_size(rank)])];
      return leaders[to_size(rank)];
    };
    std::vector<bool> joined(layout.rank_groups().size());
    for (const Chunk& chunk : layout.chunks()) {
      const bool takes_rounds = chunk.stage >= 2 || (deferring && may_defer(manifest, chunk));
      const RankGroup& holders = *chunk.holders;
      if (chunk.shards == 1 || !takes_rounds || joined[holders.number]) continue;
      joined[holders.number] = true;
      for (int part = 0; part < holders.parts; ++part) {
        for (int member = 1; member < holders.members(); ++member) {
          const int leader = leader_of(holders.rank_of(part, 0));
          leader_of(holders.rank_of(part, member)) = leader;
        }
      }
    }
    std::vector<int> ranks;
    for (int rank = 0; rank < all.size(); ++rank) {
      if (leader_of(rank) == leader_of(all.rank())) ranks.push_back(rank);
    }
    return ranks;
  }

  Transport& transport_;
  std::vector<int> ranks_;
  int position_;
  Peers peers_;
};

}  // namespace zerocore::detail
