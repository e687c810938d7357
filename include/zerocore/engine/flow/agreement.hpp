#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <zerocore/engine/flow/gradient_flow.hpp>
#include <zerocore/engine/flow/script.hpp>
#include <zerocore/engine/flow/weight_flow.hpp>
#include <zerocore/function_ref.hpp>

namespace zerocore::detail {

/// Lets ranks do different things. In a round, each of the ConnectedRanks posts one small request and learns all the
/// others, and then all start the same transfers in the same order. A rank whose request was not served posts it again.
///
/// - While any rank asks to gather, only gathers are served. So the n-th commits of all ranks share a reduction,
///   whatever was prefetched.
/// - Otherwise, commits are served.
/// - Otherwise all ranks are in a collective call, and it takes place.
///
/// Whether a call takes a round depends on the layout and on earlier rounds, never on what a rank has at hand. Ranks
/// that make the same calls therefore never wait for each other outside the library. On GPUs, a Script stands in for
/// most rounds.
class Agreement {
 public:
  /// Bits that each rank brings to a collective call. All leave with their union.
  using Flags = std::uint32_t;

  /// What a rank may bring to a collective call besides, so that no further exchange is needed.
  struct Payload {
    decltype(Request::units) words{};  ///< Every rank learns every rank's.
    const BitSet* params = nullptr;    ///< See `unite`.
  };

  static constexpr std::string_view step_call = "step()";

  Agreement(Context& context, const Reserves& reserves, Homes& homes, DeferredUpdates& deferred, WeightFlow& weights,
            GradientFlow& gradients)
      : context_(context),
        homes_(homes),
        deferred_(deferred),
        weights_(weights),
        gradients_(gradients),
        united_(carried_words(context)),
        filler_(context.allocator.allocate(context.streams.device_memory(), MemoryKind::buffers, reserves.filler,
                                           "serving other ranks")),
        rounds_(
            context, context.connected.has_all_ranks() ? united_.size() : 0,
            [this](Rounds::Requests requests) { serve(requests, {"join an all-gather or a reduction"}); },
            [this] { make_way(); }) {}

  [[nodiscard]] Rounds& rounds() { return rounds_; }

  /// Ends the stretch that the ranks are bound to, before this one does what the others cannot serve.
  void leave_script() {
    if (filler_->bytes == 0) return;
    const bool departs = script_.is_bound();
    while (script_.is_bound()) fill_in(script_.next());
    if (departs) script_.spoil();
    script_.note_collective_call();
  }
  [[nodiscard]] bool is_bound() const { return script_.is_bound(); }

  /// On all ranks, in a collective call. Until they have taken two more steps, they agree on each transfer.
  void forget_script() { script_ = {}; }

  void begin_replay() {
    leave_script();
    rounds_.count_replay();
  }

  void gather(UnitId unit) {
    Request request{RequestKind::gather};
    const bool by_itself = context_.connected.size() > 1 && weights_.is_on_this_rank_alone(unit);
    for (const UnitId fetched : weights_.reserve(unit, request.units.size(), by_itself)) {
      request.units[request.count++] = static_cast<std::uint32_t>(fetched.index());
    }
    if (!weights_.is_sharded(unit) && !deferred_.owes_all_gather(unit)) return;
    if (!by_itself) return void(round(request, {"join the gather of unit", context_.manifest.name(unit)}));
    for (const std::uint32_t fetched : std::span(request.units).first(request.count))
      weights_.serve(UnitId(fetched), RankSet(to_size(context_.peers.size()), true));
    homes_.require_sound_here();
  }

  void commit(OpenGradients& opened) {
    const BitSet chunks = gradients_.close(opened);
    if (!gradients_.is_sharded(opened.unit)) return;
    const Request request{RequestKind::commit, 1, {static_cast<std::uint32_t>(opened.unit.index())}, chunks.words()[0]};
    const Awaiting awaiting{"join the reduction of unit", context_.manifest.name(opened.unit)};
    while (round(request, awaiting, &opened, chunks.words()) != RequestKind::commit) {
    }
  }

  /// Serves the other ranks until all have arrived, and ends all transfers. `what` names the collective call and its
  /// subject, as in "read('bias')". If the ranks' differ, all throw a UsageError. `pack` is asked again whenever this
  /// rank has served another.
  Flags rendezvous(std::string_view what, Flags flags = 0, FunctionRef<Payload()> pack = {}) {
    if (context_.adapter.has_edits && context_.adapter.has_edits()) flags |= edited;
    deferred_.catch_up();
    leave_script();
    const std::string action = "arrive at " + std::string(what);
    arrive({RequestKind::rendezvous, flags, {}, std::hash<std::string_view>()(what)}, {action}, pack);
    if (what == step_call) script_.end_step();
    weights_.finish_deferred();
    context_.transfers.finish_all();
    const Rounds::Requests requests = arrivals_;
    for (std::size_t rank = 0; rank < requests.size(); ++rank) {
      flags |= requests[rank].count;
      if (requests[rank].subject == requests[0].subject) continue;
      const std::vector<std::string> where = context_.peers.all_gather_text(std::string(what), {action});
      fail<UsageError>("rank 0 is at ", where[0], " while rank ", rank, " is at ", where[rank],
                       ": all ranks must make these calls, in the same order and with the same arguments");
    }
    if ((flags & disk_failed) != 0) homes_.require_sound();
    edits_owed_ = (flags & edited) != 0;
    return flags & ~edited;
  }

  /// Every rank's request at the last collective call.
  [[nodiscard]] Rounds::Requests arrivals() const { return arrivals_; }

  /// On all ranks, after a collective call to which they have brought this set of parameters. Makes it the union of
  /// theirs.
  void unite(BitSet& params) {
    united_.empty() && context_.peers.size() > 1 ? context_.peers.unite(params, {"say which gradients it has"})
                                                 : params.merge(united_);
  }

  [[nodiscard]] bool owes_edits() const { return edits_owed_; }

  /// After a collective call at which the masters are read or changed. See AdapterHooks.
  void settle_edits() {
    if (std::exchange(edits_owed_, false)) context_.adapter.settle_edits();
  }

 private:
  static constexpr Flags edited = 1U << 31;
  static constexpr Flags disk_failed = 1U << 30;

  /// No rank knows whether a round will be a collective call, so every message of every round has room for these.
  static std::size_t carried_words(const Context& context) {
    constexpr std::size_t most = 512;
    const std::size_t words = BitSet::words_for(context.manifest.parameter_count());
    return words <= most && context.peers.size() > 1 ? words : 0;
  }

  /// Once all of the ConnectedRanks have arrived, none has a request left, and they can wait for the remaining ranks.
  void arrive(Request request, const Awaiting& awaiting, FunctionRef<Payload()> pack) {
    BitSet::Words bits;
    const auto load = [&] {
      const Payload payload = pack ? pack() : Payload{};
      request.units = payload.words;
      if (payload.params != nullptr && !united_.empty()) bits = payload.params->words();
      if (homes_.has_failed()) request.count |= disk_failed;
    };
    const bool all_connected = context_.connected.has_all_ranks();
    for (RequestKind served = RequestKind::guest; served != RequestKind::rendezvous;) {
      if (all_connected) load();
      rounds_.take_part(
          request, awaiting, [&](Rounds::Requests all) { served = serve(all, awaiting); }, bits);
    }
    if (all_connected) {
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
  RequestKind round(Request request, const Awaiting& awaiting, const OpenGradients* opened = nullptr,
                    BitSet::Words chunks = {}) {
    if (script_.is_bound() && Script::same(request, script_.next()))
      return serve(std::vector(to_size(context_.connected.size()), request), awaiting, opened, chunks);
    if (script_.is_bound()) leave_script();
    if (may_offer()) request.offer = script_.offer(request);
    RequestKind served = RequestKind::guest;
    rounds_.take_part(request, awaiting, [&](Rounds::Requests all) { served = serve(all, awaiting, opened, chunks); });
    return served;
  }

  /// For another optimizer on these ranks, whose transfers must not come between those of a stretch.
  ZEROCORE_DETAIL_RARE void make_way() {
    if (!context_.gate.try_borrow()) return;
    try {
      if (context_.life.state() != State::broken) leave_script();
    } catch (...) {
      context_.life.enter(State::broken, current_error());
    }
    context_.gate.leave();
  }

  /// Filling in with zeros would move the random bits by which sums are rounded or quantised.
  [[nodiscard]] bool may_offer() const {
    if (context_.settings.stochastic_sums || context_.settings.gradient_bits > 0) return false;
    return filler_->bytes > 0 && !homes_.any_disk() && !context_.life.is_asleep() && rounds_.is_alone();
  }

  /// Takes part in what a Script has promised of this rank, and it has not asked for.
  ZEROCORE_DETAIL_RARE void fill_in(const Request request) {
    script_.note({&request, 1});
    RankSet all(to_size(context_.peers.size()));
    for (std::size_t i = 0; i < to_size(context_.connected.size()); ++i)
      all[to_size(context_.connected.rank_at(i))] = true;
    if (request.kind == RequestKind::gather) {
      for (const std::uint32_t unit : std::span(request.units).first(request.count))
        weights_.serve(UnitId(unit), all, filler_);
      return;
    }
    const UnitId unit(request.units[0]);
    const OpenGradients zeros{unit, std::vector(context_.layout.chunks(unit).size(), OpenChunk{filler_, {}})};
    context_.streams.zero({filler_}, filler_->bytes, StreamRole::network);
    gradients_.serve(unit, &zeros, [&](std::size_t chunk) {
      return BitSet::contains({&request.subject, 1}, chunk) ? all : RankSet(all.size());
    });
  }

  RequestKind serve(Rounds::Requests requests, const Awaiting& awaiting, const OpenGradients* opened = nullptr,
                    BitSet::Words chunks = {}) {
    const RequestKind served = std::ranges::min(requests, {}, &Request::kind).kind;
    if (served == RequestKind::rendezvous) return served;
    if (filler_->bytes > 0) script_.note(requests);

    // Units are served by their place in the requests, so that what is needed now goes before what is guessed.
    std::vector<UnitId> units;
    std::vector<RankSet> asking;
    Numbering numbers;
    for (std::size_t position = 0; position < requests[0].units.size(); ++position) {
      for (std::size_t rank = 0; rank < requests.size(); ++rank) {
        if (requests[rank].kind != served || position >= requests[rank].count) continue;
        const std::size_t number = number_of(numbers, requests[rank].units[position]);
        if (number == units.size()) {
          units.push_back(UnitId(requests[rank].units[position]));
          asking.push_back(RankSet(to_size(context_.peers.size())));
        }
        asking[number][to_size(context_.connected.rank_at(rank))] = true;
      }
    }
    for (std::size_t i = 0; i < units.size(); ++i) {
      served == RequestKind::gather ? weights_.serve(units[i], asking[i])
                                    : serve_commits(requests, units[i], asking[i], opened, chunks, awaiting);
    }
    if (served == RequestKind::gather) homes_.require_sound(context_.connected.peers());
    return served;
  }

  void serve_commits(Rounds::Requests requests, UnitId unit, const RankSet& committing, const OpenGradients* opened,
                     BitSet::Words chunks, const Awaiting& awaiting) {
    const std::size_t words = BitSet::words_for(context_.layout.chunks(unit).size());
    std::vector<std::uint64_t> all;
    if (words == 1) {
      for (const Request& request : requests) all.push_back(request.subject);
    } else {
      script_.spoil();
      const std::vector<std::uint64_t> none(words);
      all = context_.connected.peers().all_gather(committing[to_size(context_.peers.rank())] ? chunks : none, awaiting);
    }
    gradients_.serve(unit, opened, [&](std::size_t chunk) {
      RankSet giving(committing.size());
      for (std::size_t position = 0; position < to_size(context_.connected.size()); ++position) {
        const std::size_t rank = to_size(context_.connected.rank_at(position));
        giving[rank] = committing[rank] && BitSet::contains(BitSet::Words(all).subspan(position * words), chunk);
      }
      return giving;
    });
  }

  Context& context_;
  Homes& homes_;
  DeferredUpdates& deferred_;
  WeightFlow& weights_;
  GradientFlow& gradients_;
  std::vector<std::uint64_t> united_;
  std::vector<Request> arrivals_;
  Buffer filler_;  ///< Of no bytes, if this rank follows no Script.
  Script script_;
  Rounds rounds_;
  bool edits_owed_ = false;
};

}  // namespace zerocore::detail
