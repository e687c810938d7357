#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>
#include <vector>

#include <zerocore/testing/rule_trial.hpp>
#include <zerocore/update/layerwise_rule.hpp>

namespace zerocore::testing {

/// Hyper and the moments are held to what `check_update_rule` asks. `measure` must set every term, from its own element
/// alone. With this `hyper`, the rule must lower the loss, and stay finite where all norms are zero.
template <LayerwiseRule U>
void check_layerwise_rule(const U& rule, const typename U::Hyper& hyper = {}) {
  using Trial = detail::RuleTrial<U>;
  using Block = typename Trial::Block;
  detail::check_declarations<U>(hyper);
  Trial::check([&](Trial& trial, std::int64_t step) {
    typename U::Coefficients coefficients = rule.prepare({hyper, step});
    const auto terms_of = [&](Block& block) {
      std::array<detail::ProbeLanes, U::norm_count> terms;
      terms.fill(std::numeric_limits<float>::quiet_NaN());
      U::measure(coefficients, block, terms.data());
      return terms;
    };
    std::array<double, U::norm_count> norms{};
    for (std::size_t term = 0; term < norms.size(); ++term) {
      const std::vector<float> values = trial.values([&](Block block) { return terms_of(block)[term]; });
      norms[term] = std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
    }
    rule.adjust(coefficients, ParamNorms{norms, Trial::size});
    trial.update([&](Block& block, std::size_t) {
      terms_of(block);
      U::apply(coefficients, block);
    });
  });
}

}  // namespace zerocore::testing
