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

/// Lets ranks do different things. In a round, every rank of a Circle posts one small request and learns all the
/// others, and then all start the same transfers in the same order. A rank whose request was not served posts it again.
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

  /// What a rank may bring to a meeting besides, so that no further exchange is needed.
  struct Baggage {
    decltype(Request::units) words{};  ///< Every rank learns every rank's.
    const BitSet* params = nullptr;    ///< See `unite`.
  };

  Agreement(Context& context, Homes& homes, Backlog& backlog, WeightFlow& weights, GradientFlow& gradients)
      : context_(context),
        homes_(homes),
        backlog_(backlog),
        weights_(weights),
        gradients_(gradients),
        united_(carried_words(context)),
        rounds_(context, context.circle.has_all_ranks() ? united_.size() : 0,
                [this](Rounds::Requests requests) { serve(requests, {"serve the other ranks"}); }) {}

  [[nodiscard]] Rounds& rounds() { return rounds_; }

  void gather(UnitId unit) {
    Request request{Errand::gather};
    const bool by_itself = context_.circle.size() > 1 && weights_.is_on_this_rank_alone(unit);
    for (const UnitId fetched : weights_.reserve(unit, request.units.size(), by_itself)) {
      request.units[request.count++] = static_cast<std::uint32_t>(fetched.index());
    }
    if (!weights_.is_sharded(unit) && !backlog_.owes_all_gather(unit)) return;
    if (!by_itself) return void(round(request, {"join the gather of unit", context_.manifest.name(unit)}));
    for (const std::uint32_t fetched : std::span(request.units).first(request.count))
      weights_.serve(UnitId(fetched), RankSet(to_size(context_.peers.size()), true));
    homes_.require_sound_here();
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
  /// as in "read('bias')". If the ranks' differ, all throw a UsageError. `pack` is asked again whenever this rank has
  /// served another.
  Flags meet(std::string_view what, Flags flags = 0, const std::function<Baggage()>& pack = {}) {
    if (context_.adapter.has_edits && context_.adapter.has_edits()) flags |= edited;
    backlog_.catch_up();
    const std::string action = "arrive at " + std::string(what);
    arrive({Errand::meet, flags, {}, std::hash<std::string_view>()(what)}, {action}, pack);
    weights_.clear_backlog();
    context_.transfers.finish_all();
    const Rounds::Requests requests = arrivals_;
    for (std::size_t rank = 0; rank < requests.size(); ++rank) {
      flags |= requests[rank].count;
      if (requests[rank].subject == requests[0].subject) continue;
      const std::vector<std::string> where = context_.peers.all_gather_text(std::string(what), {action});
      throw UsageError(text("rank 0 is at ", where[0], " while rank ", rank, " is at ", where[rank],
                            ": all ranks must make these calls, in the same order and with the same arguments"));
    }
    if ((flags & disk_failed) != 0) homes_.require_sound();
    edits_owed_ = (flags & edited) != 0;
    return flags & ~edited;
  }

  /// Every rank's request at the last meeting.
  [[nodiscard]] Rounds::Requests arrivals() const { return arrivals_; }

  /// On all ranks, after a meeting to which they have brought this set of parameters. Makes it the union of theirs.
  void unite(BitSet& params) {
    united_.empty() && context_.peers.size() > 1 ? context_.peers.unite(params, {"say which gradients it has"})
                                                 : params.merge(united_);
  }

  /// After a meeting at which the masters are read or changed. See AdapterHooks.
  void settle_edits() {
    if (std::exchange(edits_owed_, false)) context_.adapter.settle_edits();
  }

 private:
  static constexpr Flags edited = 1U << 31;
  static constexpr Flags disk_failed = 1U << 30;

  /// No rank knows whether a round will be a meeting, so every message of every round has room for these.
  static std::size_t carried_words(const Context& context) {
    constexpr std::size_t most = 512;
    const std::size_t words = BitSet::words_for(context.manifest.parameter_count());
    return words <= most && context.peers.size() > 1 ? words : 0;
  }

  /// Once all of a circle are at a meeting, none needs serving, and they can wait for the other circles.
  void arrive(Request request, const Awaiting& awaiting, const std::function<Baggage()>& pack) {
    BitSet::Words bits;
    const auto load = [&] {
      const Baggage baggage = pack ? pack() : Baggage{};
      request.units = baggage.words;
      if (baggage.params != nullptr && !united_.empty()) bits = baggage.params->words();
      if (homes_.has_failed()) request.count |= disk_failed;
    };
    const bool one_circle = context_.circle.has_all_ranks();
    for (Errand served = Errand::none; served != Errand::meet;) {
      if (one_circle) load();
      rounds_.take_part(
          request, awaiting, [&](Rounds::Requests all) { served = serve(all, awaiting); }, bits);
    }
    if (one_circle) {
      arrivals_.assign(rounds_.last_requests().begin(), rounds_.last_requests().end());
      return void(std::ranges::copy(rounds_.last_union(), united_.begin()));
    }
    load();
    AllGather everyone(*context_.policies.transport, sizeof(Request), united_.size());
    everyone.post(std::as_bytes(std::span(&request, 1)), bits);
    context_.peers.wait_for([&] { return everyone.awaited(); }, awaiting);
    arrivals_.resize(to_size(context_.peers.size()));
    everyone.copy_to(std::as_writable_bytes(std::span(arrivals_)));
    everyone.copy_union_to(united_);
  }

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
        const auto [entry, is_new] = asking.try_emplace(requests[rank].units[position], to_size(context_.peers.size()));
        if (is_new) units.emplace_back(entry->first);
        entry->second[to_size(context_.circle.rank_at(rank))] = true;
      }
    }
    for (const UnitId unit : units) {
      const RankSet& ranks = asking[static_cast<std::uint32_t>(unit.index())];
      served == Errand::gather ? weights_.serve(unit, ranks) : serve_commits(unit, ranks, opening, chunks, awaiting);
    }
    if (served == Errand::gather) homes_.require_sound(context_.circle.peers());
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
      all = context_.circle.peers().all_gather(committing[to_size(context_.peers.rank())] ? chunks : none, awaiting);
    }
    gradients_.serve(unit, opening, [&](std::size_t chunk) {
      RankSet giving(committing.size());
      for (std::size_t position = 0; position < to_size(context_.circle.size()); ++position) {
        const std::size_t rank = to_size(context_.circle.rank_at(position));
        giving[rank] = committing[rank] && BitSet::contains(BitSet::Words(all).subspan(position * words), chunk);
      }
      return giving;
    });
  }

  Context& context_;
  Homes& homes_;
  Backlog& backlog_;
  WeightFlow& weights_;
  GradientFlow& gradients_;
  std::vector<std::uint64_t> united_;
  std::vector<Request> arrivals_;
  Rounds rounds_;
  bool edits_owed_ = false;
};

}  // namespace zerocore::detail
