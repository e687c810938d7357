#pragma once

#include <algorithm>
#include <cmath>

#include <zerocore/update/adam.hpp>
#include <zerocore/update/layerwise_rule.hpp>

/// A layer-wise rule: StableAdamW (Wortsman et al., 2023). It is AdamW, slowed down for a parameter whose gradient has
/// outgrown its second moment, as happens just before a loss spike.
struct StableAdamW {
  struct Hyper : zerocore::AdamW::Hyper {};

  struct Coefficients {
    float rate1, rate2, eps, weight_decay, lr;
  };

  static constexpr auto moments = zerocore::AdamW::moments;
  static constexpr std::size_t norm_count = 1;

  /// The bias correction is folded into the moments' rates.
  static Coefficients prepare(const zerocore::UpdateContext<Hyper>& context) {
    const Hyper& h = context.hyper;
    const auto rate = [&](double beta) { return float((1 - beta) / (1 - std::pow(beta, double(context.step)))); };
    return {rate(h.beta1), rate(h.beta2), float(h.eps), float(h.weight_decay), float(h.lr)};
  }

  template <class V>
  ZEROCORE_KERNEL static void measure(const Coefficients& c, zerocore::UpdateBlock<V, 2>& block, V* terms) {
    block.moment[0] += (block.gradient - block.moment[0]) * c.rate1;
    block.moment[1] += (block.gradient * block.gradient - block.moment[1]) * c.rate2;
    terms[0] = block.gradient / max(sqrt(block.moment[1]), V(c.eps));
  }

  static void adjust(Coefficients& c, const zerocore::ParamNorms& norms) {
    const double root_mean_square = norms.l2[0] / std::sqrt(double(norms.elements));
    c.lr /= float(std::max(1.0, root_mean_square));
  }

  template <class V>
  ZEROCORE_KERNEL static void apply(const Coefficients& c, zerocore::UpdateBlock<V, 2>& block) {
    block.weight -= (block.moment[0] / (sqrt(block.moment[1]) + c.eps) + block.weight * c.weight_decay) * c.lr;
  }
};

static_assert(zerocore::LayerwiseRule<StableAdamW>);
