#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <zerocore/update/update_rule.hpp>

namespace zerocore {

/// What the ranks have measured of one whole parameter.
struct ParamNorms {
  std::span<const double> l2{};  ///< The L2 norm of each of the rule's terms.
  std::int64_t elements = 0;
};

/// An UpdateRule whose step depends on norms over each whole parameter, as LAMB's does. It also has:
/// - `static constexpr std::size_t norm_count`;
/// - `template <class V> ZEROCORE_KERNEL static void measure(const Coefficients&, UpdateBlock<V, N>&, V* terms)`, which
///   advances the moments and sets `norm_count` terms;
/// - `void adjust(Coefficients&, const ParamNorms&)`, which runs on the host.
///
/// The library first runs `measure` only to take the terms' norms, and stores nothing. After `adjust`, it runs
/// `measure` and `apply` on each block, and stores the result.
template <class U>
concept LayerwiseRule = UpdateRule<U> &&
    requires(const U& rule, typename U::Coefficients coefficients, const ParamNorms& norms,
             UpdateBlock<detail::ProbeLanes, U::moments.size()>& block, detail::ProbeLanes* terms) {
  requires U::norm_count >
  0;
  U::measure(coefficients, block, terms);
  rule.adjust(coefficients, norms);
};

}  // namespace zerocore
