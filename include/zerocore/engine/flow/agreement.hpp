#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <zerocore/engine/flow/gradient_flow.hpp>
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
/// Whether a call takes a round depends on the layout alone, never on what a rank has at hand. Ranks that make the same
/// calls therefore never wait for each other outside the library.
class Agreement {
 public:
  /// Bits that each rank brings to a meeting. All leave with their union.
  using Flags = std::uint32_t;

  Agreement(Context& context, WeightFlow& weights, GradientFlow& gradients)
      : context_(context), weights_(weights), gradients_(gradients) {}

  void gather(UnitId unit) {
    Request request{Errand::gather};
    for (const UnitId fetched : weights_.reserve(unit, request.units.size())) {
      request.units[request.count++] = static_cast<std::uint32_t>(fetched.index());
    }
    if (weights_.is_sharded(unit)) round(request, {"join the gather of unit", context_.manifest.name(unit)});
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
    const Request request{Errand::meet, flags, {}, std::hash<std::string_view>()(what)};
    const std::string action = "arrive at " + std::string(what);
    while (round(request, {action}) != Errand::meet) {
    }
    context_.transfers.finish_all();
    for (std::size_t rank = 0; rank < requests_.size(); ++rank) {
      flags |= requests_[rank].count;
      if (requests_[rank].subject == requests_[0].subject) continue;
      const std::vector<std::string> where = context_.peers.all_gather_text(std::string(what), {action});
      throw UsageError(text("rank 0 is at ", where[0], " while rank ", rank, " is at ", where[rank],
                            ": all ranks must make these calls, in the same order and with the same arguments"));
    }
    return flags;
  }

 private:
  /// In order of precedence.
  enum class Errand : std::uint32_t { gather, commit, meet };

  struct Request {
    Errand errand = Errand::meet;
    std::uint32_t count = 0;  ///< Of `units`; at a meeting, its flags.
    std::array<std::uint32_t, 8> units{};
    std::uint64_t subject = 0;  ///< A meeting's hash, or which of its unit's first 64 chunks a commit has.
  };

  /// Returns what was served.
  Errand round(const Request& request, const Awaiting& awaiting, const Opening* opening = nullptr,
               BitSet::Words chunks = {}) {
    requests_ = context_.peers.all_gather_one(request, awaiting);
    const Errand served = std::ranges::min(requests_, {}, &Request::errand).errand;
    if (served == Errand::meet) return served;

    // Units are served by their place in the requests, so that what is needed now goes before what is guessed.
    std::vector<UnitId> units;
    std::map<std::uint32_t, RankSet> asking;
    for (std::size_t position = 0; position < request.units.size(); ++position) {
      for (std::size_t rank = 0; rank < requests_.size(); ++rank) {
        if (requests_[rank].errand != served || position >= requests_[rank].count) continue;
        const auto [entry, is_new] = asking.try_emplace(requests_[rank].units[position], requests_.size());
        if (is_new) units.emplace_back(entry->first);
        entry->second[rank] = true;
      }
    }
    for (const UnitId unit : units) {
      const RankSet& ranks = asking[static_cast<std::uint32_t>(unit.index())];
      served == Errand::gather ? weights_.serve(unit, ranks) : serve_commits(unit, ranks, opening, chunks, awaiting);
    }
    return served;
  }

  void serve_commits(UnitId unit, const RankSet& committing, const Opening* opening, BitSet::Words chunks,
                     const Awaiting& awaiting) {
    const std::size_t words = BitSet::words_for(context_.layout.chunks(unit).size());
    std::vector<std::uint64_t> all;
    if (words == 1) {
      for (const Request& request : requests_) all.push_back(request.subject);
    } else {
      const std::vector<std::uint64_t> none(words);
      all = context_.peers.all_gather(committing[to_size(context_.peers.rank())] ? chunks : none, awaiting);
    }
    gradients_.serve(unit, opening, [&](std::size_t rank, std::size_t chunk) {
      return committing[rank] && BitSet::contains(BitSet::Words(all).subspan(rank * words), chunk);
    });
  }

  Context& context_;
  WeightFlow& weights_;
  GradientFlow& gradients_;
  std::vector<Request> requests_;
};

}  // namespace zerocore::detail
