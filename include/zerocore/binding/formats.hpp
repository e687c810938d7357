#pragma once

#include <concepts>
#include <cstddef>
#include <type_traits>
#include <vector>

#include <zerocore/layout/formats.hpp>
#include <zerocore/storage/cast_on_gather.hpp>
#include <zerocore/storage/fp32.hpp>
#include <zerocore/storage/split_master.hpp>
#include <zerocore/update/per_group.hpp>

namespace zerocore::detail {

/// Float weights are their own masters.
template <class Weight, class Master>
using MasterOf = std::conditional_t<std::same_as<Weight, float>, WeightsAreMaster, Master>;

template <class Master, class Moments>
constexpr ChunkFormat trainable_format(DataType sums) {
  return {.sum_type = sums,
          .master_bytes = size_or_zero<typename Master::Element>,
          .moment_bytes = size_or_zero<typename Moments::Element>,
          .scale_bytes = size_or_zero<typename ScaleOf<Moments>::Type>,
          .granule = granule_of<Moments>,
          .keeps_weights = keeps_weights<Master>,
          .is_exact = std::same_as<Master, WeightsAreMaster> || std::same_as<Master, Fp32Master> ||
                      std::same_as<Master, SplitMaster> || std::same_as<Master, CastOnGather>};
}

/// <zerocore/muon.hpp> defines it, so other programs compile nothing that works on whole matrices.
template <class Rule>
struct MatrixPlanning;

template <class Rule>
void add_rule(Formats& formats, std::type_identity<Rule>) {
  RuleFormat format{static_cast<int>(Rule::moments.size())};
  if constexpr (LayerwiseRule<Rule>) format.norm_count = Rule::norm_count;
  if constexpr (MatrixRule<Rule>) {
    format.on_matrices = true;
    format.scratch_count = Rule::scratch_count;
    if constexpr (requires { Rule::row_moment; }) format.row_moment = Rule::row_moment.name;
    constexpr bool included = requires { sizeof(MatrixPlanning<Rule>); };
    static_assert(
        included,
        "A MatrixRule needs a library for its products: include <zerocore/muon.hpp>, and link zerocore::muon.");
    if constexpr (included) formats.plan_matrices = MatrixPlanning<Rule>::plan;
  }
  formats.rules.push_back(format);
}

template <class... Rules>
void add_rule(Formats& formats, std::type_identity<PerGroup<Rules...>>) {
  (add_rule(formats, std::type_identity<Rules>()), ...);
}

/// What these storages keep for each element. It has no rules yet.
template <class Weight, class Master, class Moments>
Formats storage_formats(DataType sums) {
  return {data_type<Weight>, trainable_format<MasterOf<Weight, Master>, Moments>(sums),
          trainable_format<WeightsAreMaster, Moments>(DataType::f32)};
}

/// For a `Policies<...>` and its groups.
template <class P>
Formats formats_of([[maybe_unused]] const std::vector<typename P::Update::Hyper>& groups) {
  Formats formats =
      storage_formats<typename P::Weight, typename P::Master, typename P::Moments>(data_type<typename P::GradientSum>);
  add_rule(formats, std::type_identity<typename P::Update>());
  if constexpr (is_per_group<typename P::Update>) {
    for (const auto& group : groups) formats.rule_of_group.push_back(group.index());
  }
  return formats;
}

}  // namespace zerocore::detail
