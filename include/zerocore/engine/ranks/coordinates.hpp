#pragma once

#include <cstring>
#include <string>
#include <vector>

#include <zerocore/engine/ranks/peers.hpp>
#include <zerocore/layout/rank_group.hpp>

namespace zerocore::detail {

/// On all ranks, whose manifests are known to agree. Tells each which tensor-parallel parts the others hold.
ZEROCORE_DETAIL_RARE inline RankCoordinates find_coordinates(Peers& peers, const Manifest& manifest) {
  std::vector<ParamId> first;  // for each value of holders_of
  bool any_cut = false;
  for (std::size_t index = 0; index < manifest.parameter_count(); ++index) {
    if (holders_of(manifest, ParamId(index)) == first.size()) first.push_back(ParamId(index));
    any_cut |= manifest.spec(ParamId(index)).part.parts > 1;
  }
  RankCoordinates coordinates{peers.rank()};
  if (!any_cut) return coordinates;

  const auto index_of = [&](ParamId param) { return manifest.spec(param).part.index; };
  const auto is_own = [&](ParamId param) { return manifest.lives_on(manifest.unit(param), peers.rank()); };
  std::string own;
  peers.together("construct its optimizer", [&] {
    for (std::size_t index = 0; index < manifest.parameter_count(); ++index) {
      const ParamId param(index);
      const ParamId like = first[holders_of(manifest, param)];
      if (!is_own(param) || index_of(param) == index_of(like)) continue;
      fail<UsageError>("rank ", peers.rank(), " holds part ", index_of(like), " of ", in_quotes(manifest.name(like)),
                       " but part ", index_of(param), " of ", in_quotes(manifest.name(param)),
                       ". If that is meant, give them different `grouping`s");
    }
    for (const ParamId param : first) {
      const int index = index_of(param);
      if (is_own(param)) own.append(reinterpret_cast<const char*>(&index), sizeof(index));
    }
  });
  const std::vector<std::string> all = peers.all_gather_text(own, {"say which parts it holds"});
  std::vector<std::size_t> read(all.size());
  for (const ParamId param : first) {
    std::vector<int>& parts = coordinates.parts.emplace_back();
    for (const int owner : owners_of(manifest, manifest.unit(param), peers.size())) {
      std::memcpy(&parts.emplace_back(), &all[to_size(owner)][read[to_size(owner)]], sizeof(int));
      read[to_size(owner)] += sizeof(int);
    }
  }
  return coordinates;
}

}  // namespace zerocore::detail
