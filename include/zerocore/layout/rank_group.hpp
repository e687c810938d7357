#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <numeric>
#include <tuple>
#include <vector>

#include <zerocore/model/manifest.hpp>
#include <zerocore/numeric/scalars.hpp>

namespace zerocore::detail {

/// Parameters for which this is equal are held by the same ranks: the number of their owners' list, their number of
/// tensor-parallel parts, and its grouping.
using RankGroupKey = std::tuple<std::size_t, int, int>;

inline RankGroupKey rank_group_key(const Manifest& manifest, ParamId param) {
  const TensorPart& part = manifest.spec(param).part;
  return {owner_list(manifest, manifest.unit(param)), part.parts, part.parts > 1 ? part.grouping : 0};
}

/// In order. A unit that names none has all.
inline std::vector<int> owners_of(const Manifest& manifest, UnitId unit, int ranks) {
  const std::span<const int> named = manifest.owners(unit);
  if (!named.empty() && named.back() >= ranks) {
    throw UsageError(text("unit ", in_quotes(manifest.name(unit)), " lives on rank ", named.back(),
                          ", but the ranks are 0 to ", ranks - 1));
  }
  std::vector<int> owners(named.begin(), named.end());
  if (owners.empty()) owners.resize(to_size(ranks));
  if (named.empty()) std::iota(owners.begin(), owners.end(), 0);
  return owners;
}

/// Which rank this is, and which part each rank holds.
struct RankCoordinates {
  int rank = 0;
  /// For each owner, in order. Where there is no entry, consecutive owners hold consecutive parts.
  std::map<RankGroupKey, std::vector<int>> parts{};
};

/// The ranks that hold a chunk, from the view of one rank. Those that hold the same tensor-parallel part are that
/// part's *members*: they are data-parallel, and the chunk is sharded among them.
struct RankGroup {
  std::size_t number = 0;
  int parts = 1;
  std::vector<int> ranks;  ///< By part, and then in order.
  int position = -1;       ///< Of this rank among them, if it is there.
  /// Turns the members' mean gradient into one for which all ranks count, and each tensor-parallel group once.
  double share = 1;

  /// Of the parameters that are held as this one is.
  ZEROCORE_DETAIL_RARE RankGroup(std::size_t order, const Manifest& manifest, ParamId param, int all_ranks,
                                 const RankCoordinates& coordinates)
      : number(order), parts(manifest.spec(param).part.parts) {
    const std::vector<int> owners = owners_of(manifest, manifest.unit(param), all_ranks);
    const auto known = coordinates.parts.find(rank_group_key(manifest, param));
    if (std::ssize(owners) % parts != 0) {
      throw UsageError(text("parameter ", in_quotes(manifest.name(param)), " has ", parts,
                            " parts, which does not divide the ", owners.size(), " ranks that hold it"));
    }
    std::vector<std::vector<int>> by_part(to_size(parts));
    for (std::size_t i = 0; i < owners.size(); ++i)
      by_part[known != coordinates.parts.end() ? to_size(known->second[i]) : i % to_size(parts)].push_back(owners[i]);
    for (std::size_t part = 0; part < by_part.size(); ++part) {
      if (by_part[part].size() * by_part.size() != owners.size()) {
        throw UsageError(text(by_part[part].size(), " of the ", owners.size(), " ranks that hold parameter ",
                              in_quotes(manifest.name(param)), " give its part's index as ", part, ", but each of its ",
                              parts, " parts must be on as many ranks"));
      }
      ranks.insert(ranks.end(), by_part[part].begin(), by_part[part].end());
    }
    if (const auto own = std::ranges::find(ranks, coordinates.rank); own != ranks.end())
      position = static_cast<int>(own - ranks.begin());
    share = static_cast<double>(owners.size()) / all_ranks;
  }

  [[nodiscard]] bool includes_this_rank() const { return position >= 0; }
  [[nodiscard]] int members() const { return static_cast<int>(ranks.size()) / parts; }
  /// These two are 0 for a rank that is not in the rank group.
  [[nodiscard]] int own_part() const { return std::max(position, 0) / members(); }
  [[nodiscard]] int own_member() const { return std::max(position, 0) % members(); }
  [[nodiscard]] int rank_of(int part, int member) const { return ranks[to_size(part * members() + member)]; }
};

}  // namespace zerocore::detail
