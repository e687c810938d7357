#pragma once

#include <concepts>
#include <cstddef>
#include <type_traits>

#include <zerocore/layout/footprint.hpp>
#include <zerocore/storage/chunk_storage.hpp>

namespace zerocore::detail {

/// Float weights are their own masters.
template <class Weight, class Master>
using MasterOf = std::conditional_t<std::same_as<Weight, float>, WeightsAreMaster, Master>;

template <class Master, class Moments>
constexpr ChunkFormat trainable_format(DataType sums, std::size_t moments) {
  return {sums,
          size_or_zero<typename Master::Element>,
          size_or_zero<typename Moments::Element>,
          size_or_zero<typename ScaleOf<Moments>::Type>,
          granule_of<Moments>,
          static_cast<int>(moments),
          keeps_weights<Master>};
}

/// What these policies keep for each element, under a rule with so many moments.
template <class Weight, class Master, class Moments>
constexpr Formats formats_of(DataType sums, std::size_t moments) {
  return {data_type<Weight>, trainable_format<MasterOf<Weight, Master>, Moments>(sums, moments),
          trainable_format<WeightsAreMaster, Moments>(DataType::f32, moments)};
}

/// The same for a `Policies<...>`.
template <class P>
constexpr Formats formats_of() {
  return formats_of<typename P::Weight, typename P::Master, typename P::Moments>(data_type<typename P::GradientSum>,
                                                                                 P::Update::moments.size());
}

}  // namespace zerocore::detail
