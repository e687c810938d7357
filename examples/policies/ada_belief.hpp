#pragma once

#include <array>
#include <cmath>

#include <zerocore/update/update_rule.hpp>

/// An update rule: AdaBelief (Zhuang et al., 2020). It is Adam, scaled by how far gradients stray from their mean.
struct AdaBelief {
  struct Hyper {
    double lr = 1e-3;
    double beta1 = 0.9;
    double beta2 = 0.999;
    double eps = 1e-16;

    void fields(zerocore::Fields& fields) {
      fields.add("lr", lr, {.min = 0});
      fields.add("beta1", beta1, {.min = 0, .below = 1});
      fields.add("beta2", beta2, {.min = 0, .below = 1});
      fields.add("eps", eps, {.min = 0});
    }
  };

  struct Coefficients {
    float rate1, rate2, eps, correction, step_size;
  };

  static constexpr std::array moments{zerocore::Moment{"exp_avg"}, zerocore::Moment{"exp_avg_var", true}};

  static Coefficients prepare(const zerocore::UpdateContext<Hyper>& context) {
    const Hyper& h = context.hyper;
    const auto t = static_cast<double>(context.step);
    return {float(1 - h.beta1), float(1 - h.beta2), float(h.eps), float(1 / (1 - std::pow(h.beta2, t))),
            float(h.lr / (1 - std::pow(h.beta1, t)))};
  }

  template <class V>
  ZEROCORE_KERNEL static void apply(const Coefficients& c, zerocore::UpdateBlock<V, 2>& block) {
    V& mean = block.moment[0];
    V& variance = block.moment[1];
    mean = mean + (block.gradient - mean) * c.rate1;
    const V surprise = block.gradient - mean;
    variance = variance + (surprise * surprise - variance) * c.rate2 + c.eps;
    block.weight = block.weight - mean * c.step_size / (sqrt(variance * c.correction) + c.eps);
  }
};

static_assert(zerocore::UpdateRule<AdaBelief>);
