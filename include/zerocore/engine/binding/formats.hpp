#pragma once

#include <concepts>
#include <cstddef>
#include <type_traits>
#include <vector>

#include <zerocore/layout/footprint.hpp>
#include <zerocore/storage/chunk_storage.hpp>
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
          .keeps_weights = keeps_weights<Master>};
}

template <class Rule>
constexpr RuleFormat rule_format() {
  RuleFormat format{static_cast<int>(Rule::moments.size())};
  if constexpr (LayerwiseRule<Rule>) format.norm_count = Rule::norm_count;
  if constexpr (MatrixRule<Rule>) {
    format.on_matrices = true;
    format.scratch_count = Rule::scratch_count;
  }
  return format;
}

template <class U>
std::vector<RuleFormat> rule_formats(std::type_identity<U>) {
  return {rule_format<U>()};
}

template <class... Rules>
std::vector<RuleFormat> rule_formats(std::type_identity<PerGroup<Rules...>>) {
  return {rule_format<Rules>()...};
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
  formats.rules = rule_formats(std::type_identity<typename P::Update>());
  if constexpr (is_per_group<typename P::Update>) {
    for (const auto& group : groups) formats.rule_of_group.push_back(group.index());
  }
  return formats;
}

}  // namespace zerocore::detail
