// The passes that come before the update, for rules that need more than one element. They change no state.
#pragma once

#include <cstddef>
#include <cstdint>

#include <zerocore/kernels/state_kernels.hpp>

namespace zerocore::detail {

/// Gives one of a LayerwiseRule's terms, to be measured. The loads that it does not need are optimised away.
template <class View, class Rule, std::size_t Term>
struct TermKernel {
  using Row = typename UpdateKernel<View, Rule>::Row;
  static constexpr int granule = View::granule;

  UpdateKernel<View, Rule> update;

  template <class V>
  ZEROCORE_KERNEL V apply(const Row& row, std::int64_t at) const {
    auto values = update.template load<V>(row, at);
    V terms[Rule::norm_count];
    Rule::measure(row.coefficients, values, terms);
    return terms[Term];
  }

  template <class V>
  ZEROCORE_KERNEL V result(const Row& row, std::int64_t at) const {
    return apply<V>(row, at);
  }
};

/// Writes a MatrixRule's direction where the update will find its result.
template <class View, class Rule>
struct DirectionKernel {
  using Row = typename UpdateKernel<View, Rule>::Row;
  static constexpr int granule = View::granule;

  UpdateKernel<View, Rule> update;

  template <class V>
  ZEROCORE_KERNEL void apply(const Row& row, std::int64_t at) const {
    auto values = update.template load<V>(row, at);
    update.matrix.store(at, Rule::direction(row.coefficients, values));
  }
};

}  // namespace zerocore::detail
