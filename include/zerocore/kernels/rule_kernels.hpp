// The passes that come before the update, for rules that need more than one element. They change no state.
#pragma once

#include <cmath>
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

/// Scales matrices that have been measured. It reads their statistics itself, so the host does not wait for a GPU.
template <class T>
struct NormalizeKernel {
  struct Row {
    std::int64_t offset;
    std::int64_t size;
    const GradientStats* stats;
  };
  static constexpr int granule = 1;

  T* matrices;
  double norm;
  double eps;

  template <class V>
  ZEROCORE_KERNEL void apply(const Row& row, std::int64_t at) const {
    const double found = std::sqrt(in_global_memory(row.stats)->squares), divisor = found < eps ? eps : found;
    T* const values = in_global_memory(matrices) + row.offset + at;
    (V::load(values) * static_cast<float>(divisor == 0 ? 0 : norm / divisor)).store(values);
  }
};

}  // namespace zerocore::detail
