#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <zerocore/engine/flow/gradient_flow.hpp>
#include <zerocore/engine/flow/rounds.hpp>
#include <zerocore/engine/flow/weight_flow.hpp>

namespace zerocore::detail {

/// Lets ranks do different things. In a round, every rank posts one small request and learns all the others, and then
/// all start the same transfers in the same order. A rank whose request was not served posts it again.
///
/// - While any rank asks to gather, only gathers are served. So the n-th commits of all ranks share a reduction,
///   whatever was prefetched.
/// - Otherwise, commits are served.
/// - Otherwise all ranks are at a meeting, and it takes place.
///
/// Whether a call takes a round depends on the layout and on earlier rounds, never on what a rank has at hand. Ranks
/// that make the same calls therefore never wait for each other outside the library.
class Agreement {
 public:
  /// Bits that each rank brings to a meeting. All leave with their union.
  using Flags = std::uint32_t;

  Agreement(Context& context, Homes& homes, const Backlog& backlog, WeightFlow& weights, GradientFlow& gradients)
      : context_(context),
        homes_(homes),
        backlog_(backlog),
        weights_(weights),
        gradients_(gradients),
        rounds_(context, [this](Rounds::Requests requests) { serve(requests, {"serve the other ranks"}); }) {}

  [[nodiscard]] Rounds& rounds() { return rounds_; }

  void gather(UnitId unit) {
    Request request{Errand::gather};
    for (const UnitId fetched : weights_.reserve(unit, request.units.size())) {
      request.units[request.count++] = static_cast<std::uint32_t>(fetched.index());
    }
    if (weights_.is_sharded(unit) || backlog_.owes_all_gather(unit))
      round(request, {"join the gather of unit", context_.manifest.name(unit)});
  }

  void commit(Opening& opening) {
    const BitSet chunks = gradients_.close(opening);
    if (!gradients_.is_sharded(opening.unit)) return;
    const Request request{Errand::commit, 1, {static_cast<std::uint32_t>(opening.unit.index())}, chunks.words()[0]};
    const Awaiting awaiting{"join the reduction of unit", context_.manifest.name(opening.unit)};
    while (round(request, awaiting, &opening, chunks.words()) != Errand::commit) {
    }
  }

  /// Serves the other ranks until all have arrived, and ends all transfers. `what` names the meeting and its subject,
  /// as in "read('bias')". If the ranks' differ, all throw a UsageError.
  Flags meet(std::string_view what, Flags flags = 0) {
    if (context_.adapter.has_edits && context_.adapter.has_edits()) flags |= edited;
    const Request request{Errand::meet, flags, {}, std::hash<std::string_view>()(what)};
    const std::string action = "arrive at " + std::string(what);
    while (round(request, {action}) != Errand::meet) {
    }
    weights_.clear_backlog();
    context_.transfers.finish_all();
    homes_.require_sound();
    const Rounds::Requests requests = rounds_.last_requests();
    for (std::size_t rank = 0; rank < requests.size(); ++rank) {
      flags |= requests[rank].count;
      if (requests[rank].subject == requests[0].subject) continue;
      const std::vector<std::string> where = context_.peers.all_gather_text(std::string(what), {action});
      throw UsageError(text("rank 0 is at ", where[0], " while rank ", rank, " is at ", where[rank],
                            ": all ranks must make these calls, in the same order and with the same arguments"));
    }
    edits_owed_ = (flags & edited) != 0;
    return flags & ~edited;
  }

  /// After a meeting at which the masters are read or changed. See AdapterHooks.
  void settle_edits() {
    if (std::exchange(edits_owed_, false)) context_.adapter.settle_edits();
  }

 private:
  static constexpr Flags edited = 1U << 31;

  /// Returns what was served.
  Errand round(const Request& request, const Awaiting& awaiting, const Opening* opening = nullptr,
               BitSet::Words chunks = {}) {
    Errand served = Errand::none;
    rounds_.take_part(request, awaiting, [&](Rounds::Requests all) { served = serve(all, awaiting, opening, chunks); });
    return served;
  }

  Errand serve(Rounds::Requests requests, const Awaiting& awaiting, const Opening* opening = nullptr,
               BitSet::Words chunks = {}) {
    const Errand served = std::ranges::min(requests, {}, &Request::errand).errand;
    if (served == Errand::meet) return served;

    // Units are served by their place in the requests, so that what is needed now goes before what is guessed.
    std::vector<UnitId> units;
    std::map<std::uint32_t, RankSet> asking;
    for (std::size_t position = 0; position < requests[0].units.size(); ++position) {
      for (std::size_t rank = 0; rank < requests.size(); ++rank) {
        if (requests[rank].errand != served || position >= requests[rank].count) continue;
        const auto [entry, is_new] = asking.try_emplace(requests[rank].units[position], requests.size());
        if (is_new) units.emplace_back(entry->first);
        entry->second[rank] = true;
      }
    }
    for (const UnitId unit : units) {
      const RankSet& ranks = asking[static_cast<std::uint32_t>(unit.index())];
      served == Errand::gather ? weights_.serve(unit, ranks) : serve_commits(unit, ranks, opening, chunks, awaiting);
    }
    if (served == Errand::gather) homes_.require_sound();
    return served;
  }

  void serve_commits(UnitId unit, const RankSet& committing, const Opening* opening, BitSet::Words chunks,
                     const Awaiting& awaiting) {
    const std::size_t words = BitSet::words_for(context_.layout.chunks(unit).size());
    std::vector<std::uint64_t> all;
    if (words == 1) {
      for (const Request& request : rounds_.last_requests()) all.push_back(request.subject);
    } else {
      const std::vector<std::uint64_t> none(words);
      all = context_.peers.all_gather(committing[to_size(context_.peers.rank())] ? chunks : none, awaiting);
    }
    gradients_.serve(unit, opening, [&](std::size_t rank, std::size_t chunk) {
      return committing[rank] && BitSet::contains(BitSet::Words(all).subspan(rank * words), chunk);
    });
  }

  Context& context_;
  Homes& homes_;
  const Backlog& backlog_;
  WeightFlow& weights_;
  GradientFlow& gradients_;
  Rounds rounds_;
  bool edits_owed_ = false;
};

}  // namespace zerocore::detail
