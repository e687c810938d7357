#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <vector>

#include <zerocore/layout/chunk.hpp>
#include <zerocore/model/manifest.hpp>

namespace zerocore::detail {

/// In order. A unit that names none has all.
inline std::vector<int> owners_of(const Manifest& manifest, UnitId unit, int ranks) {
  const std::span<const int> named = manifest.owners(unit);
  if (!named.empty() && named.back() >= ranks) {
    fail<UsageError>("unit ", in_quotes(manifest.name(unit)), " lives on rank ", named.back(),
                     ", but the ranks are 0 to ", ranks - 1);
  }
  std::vector<int> owners(named.begin(), named.end());
  if (owners.empty()) owners.resize(to_size(ranks));
  if (named.empty()) std::iota(owners.begin(), owners.end(), 0);
  return owners;
}

/// Over how many nodes a reduction among `count` ranks, in rising order, takes two levels. It is 1 unless each of those
/// nodes has as many of them, and more than one.
template <class RankOf>
int nodes_to_reduce_over(int count, const RankOf& rank_of, int ranks_per_node) {
  const auto node = [&](int index) { return rank_of(index) / ranks_per_node; };
  if (node(0) == node(count - 1)) return 1;
  int width = 1;
  while (node(width) == node(0)) ++width;
  if (width == 1 || count % width != 0) return 1;
  for (int first = width; first < count; first += width) {
    if (node(first) == node(first - 1) || node(first) != node(first + width - 1)) return 1;
  }
  return count / width;
}

/// Which rank this is, which part each rank holds, and which ranks share a node.
struct RankCoordinates {
  int rank = 0;
  /// By `holders_of`, and then for each owner. If it is empty, consecutive owners hold consecutive parts.
  std::vector<std::vector<int>> parts{};
  int ranks_per_node = 0;  ///< 0 for all of them.
};

/// The ranks that hold the parameters which are held as this one is.
ZEROCORE_DETAIL_RARE inline RankGroup make_rank_group(std::size_t number, const Manifest& manifest, ParamId param,
                                                      int all_ranks, const RankCoordinates& coordinates) {
  const std::vector<int> owners = owners_of(manifest, manifest.unit(param), all_ranks);
  const int parts = manifest.spec(param).part.parts;
  const std::size_t key = holders_of(manifest, param);
  if (std::ssize(owners) % parts != 0) {
    fail<UsageError>("parameter ", in_quotes(manifest.name(param)), " has ", parts,
                     " parts, which does not divide the ", owners.size(), " ranks that hold it");
  }
  RankGroup group{number, parts};
  std::vector<int>& ranks = group.ranks;
  std::vector<std::vector<int>> by_part(to_size(parts));
  for (std::size_t i = 0; i < owners.size(); ++i)
    by_part[parts > 1 && key < coordinates.parts.size() ? to_size(coordinates.parts[key][i]) : i % to_size(parts)]
        .push_back(owners[i]);
  for (std::size_t part = 0; part < by_part.size(); ++part) {
    if (by_part[part].size() * by_part.size() != owners.size()) {
      fail<UsageError>(by_part[part].size(), " of the ", owners.size(), " ranks that hold parameter ",
                       in_quotes(manifest.name(param)), " give its part's index as ", part, ", but each of its ", parts,
                       " parts must be on as many ranks");
    }
    ranks.insert(ranks.end(), by_part[part].begin(), by_part[part].end());
  }
  if (const auto own = std::ranges::find(ranks, coordinates.rank); own != ranks.end())
    group.position = static_cast<int>(own - ranks.begin());
  return group;
}

}  // namespace zerocore::detail
