// What a pipeline and tensor parallelism do to the mean over ranks.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include <zerocore/model/manifest.hpp>
#include <zerocore/numeric/scalars.hpp>

namespace zerocore::detail {

/// Experts and a pipeline's stages are declared alike, but their gradients are divided by different numbers. A model
/// with experts has a trunk on all ranks, and a pipeline has at most a tied weight there.
ZEROCORE_DETAIL_RARE inline void check_pipeline(const Manifest& manifest, int ranks) {
  if (const auto stages = manifest.pipeline_stages()) {
    if (ranks % *stages == 0) return;
    fail<UsageError>("the pipeline has ", *stages, " stages, which does not divide the ", ranks, " ranks");
  }
  const std::string* on_some_ranks = nullptr;
  for (std::size_t index = 0; index < manifest.unit_count(); ++index) {
    const UnitId unit(index);
    const auto owners = std::ssize(manifest.owners(unit));
    if (manifest.parameters(unit).empty()) continue;
    if (owners == 0 && manifest.max_stage(unit) > 1) return;
    if (owners > 0 && owners < ranks && on_some_ranks == nullptr) on_some_ranks = &manifest.name(unit);
  }
  if (on_some_ranks == nullptr) return;
  fail<UsageError>(
      "unit ", Quoted{*on_some_ranks},
      " lives on some ranks only, and the model has no trunk on all of them, so it may be a pipeline. In "
      "describe(), call manifest.set_pipeline_stages() with the number of stages, and leave that number out "
      "of the step's gradient_factor. If these units are experts, call it with 1");
}

/// For each parameter, over how many tensor-parallel ranks its gradients are added. See ParamSpec::sum_over_parts.
ZEROCORE_DETAIL_RARE inline std::vector<int> count_summed_parts(const Manifest& manifest, int ranks) {
  constexpr int several = -1;
  std::vector<int> of_unit(manifest.unit_count()), of_owners(manifest.unit_count() + 1), counts;
  for (std::size_t index = 0; index < manifest.parameter_count(); ++index) {
    const UnitId unit = manifest.unit(ParamId(index));
    const int parts = manifest.spec(ParamId(index)).part.parts;
    for (int* seen : {&of_unit[unit.index()], &of_owners[owner_list(manifest, unit)]}) {
      if (parts > 1) *seen = *seen == 0 || *seen == parts ? parts : several;
    }
  }
  for (std::size_t index = 0; index < manifest.parameter_count(); ++index) {
    const ParamId param(index);
    const UnitId unit = manifest.unit(param);
    int parts = declared_summed_parts(manifest, param);
    const int nearest = of_unit[unit.index()] != 0 ? of_unit[unit.index()] : of_owners[owner_list(manifest, unit)];
    if (manifest.spec(param).sum_over_parts && parts == 1 && nearest != 0) parts = nearest;
    if (parts == several) {
      fail<UsageError>("parameter ", Quoted{manifest.name(param)},
                       " has sum_over_parts, but those beside it are cut "
                       "into different numbers of parts: give it the number as .part = {.parts = ...}");
    }
    const auto owners = manifest.owners(unit).empty() ? ranks : std::ssize(manifest.owners(unit));
    if (owners % parts != 0) {
      fail<UsageError>("parameter ", Quoted{manifest.name(param)}, " is summed over ", parts,
                       " parts, which does not divide the ", owners, " ranks that hold it");
    }
    counts.push_back(parts);
  }
  return counts;
}

}  // namespace zerocore::detail
