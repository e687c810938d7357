#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>

#include <zerocore/update/adam.hpp>
#include <zerocore/update/layerwise_rule.hpp>

namespace zerocore {

/// LAMB (You et al., 2020): AdamW's update, rescaled for each parameter so that its norm is `lr` times the weights'.
/// Where either norm is zero it is not rescaled.
struct Lamb {
  struct Hyper {
    double lr = 1e-3;
    double beta1 = 0.9;
    double beta2 = 0.999;
    double eps = 1e-6;
    double weight_decay = 1e-2;
    double min_coeff = 0;        ///< The floor of the trust ratio: the weights' norm over the update's.
    double max_coeff = 0;        ///< Its ceiling, unless it is 0. The floor wins.
    bool debias_moments = true;  ///< Corrects the moments' bias before the trust ratio is taken.
    bool debias_rate = false;    ///< Multiplies the rate by `sqrt(1 - beta2^step) / (1 - beta1^step)`.
    bool eps_inside_sqrt = false;

    void fields(Fields& fields) {
      detail::add_adam_fields(fields, *this);
      fields.add("min_coeff", min_coeff, {.min = 0});
      fields.add("max_coeff", max_coeff, {.min = 0});
      fields.add("debias_moments", debias_moments);
      fields.add("debias_rate", debias_rate);
      fields.add("eps_inside_sqrt", eps_inside_sqrt);
    }
  };

  struct Coefficients {
    float rate1, beta2, rate2, correction1, correction2, eps, weight_decay, step_size, inner_eps, min_coeff, max_coeff;
  };

  static constexpr std::array moments{Moment{"exp_avg"}, Moment{"exp_avg_sq", true}};
  static constexpr std::size_t norm_count = 2;

  [[nodiscard]] static Coefficients prepare(const UpdateContext<Hyper>& context) {
    const Hyper& h = context.hyper;
    const auto step = static_cast<double>(context.step);
    const double bias1 = 1 - std::pow(h.beta1, step), bias2 = 1 - std::pow(h.beta2, step);
    return {.rate1 = static_cast<float>(1 - h.beta1),
            .beta2 = static_cast<float>(h.beta2),
            .rate2 = static_cast<float>(1 - h.beta2),
            .correction1 = static_cast<float>(h.debias_moments ? 1 / bias1 : 1),
            .correction2 = static_cast<float>(h.debias_moments ? 1 / std::sqrt(bias2) : 1),
            .eps = static_cast<float>(h.eps_inside_sqrt ? 0 : h.eps),
            .weight_decay = static_cast<float>(h.weight_decay),
            .step_size = static_cast<float>(h.debias_rate ? h.lr * std::sqrt(bias2) / bias1 : h.lr),
            .inner_eps = static_cast<float>(h.eps_inside_sqrt ? h.eps * (h.debias_moments ? bias2 : 1) : 0),
            .min_coeff = static_cast<float>(h.min_coeff),
            .max_coeff = static_cast<float>(h.max_coeff)};
  }

  template <class V>
  ZEROCORE_KERNEL static void measure(const Coefficients& c, UpdateBlock<V, 2>& block, V* terms) {
    block.moment[0] += (block.gradient - block.moment[0]) * c.rate1;
    block.moment[1] = block.moment[1] * c.beta2 + block.gradient * c.rate2 * block.gradient;
    terms[0] = block.weight;
    terms[1] = update(c, block);
  }

  static void adjust(Coefficients& c, const ParamNorms& norms) {
    const double weights = norms.l2[0], update = norms.l2[1];
    if (!(weights > 0 && update > 0)) return;
    const double ratio = weights / update, rate = c.step_size, floor = c.min_coeff, ceiling = c.max_coeff;
    const double kept = std::max(floor, ceiling > 0 ? std::min(ratio, ceiling) : ratio);
    c.step_size = static_cast<float>(kept == ratio ? rate * weights / update : rate * kept);
  }

  template <class V>
  ZEROCORE_KERNEL static void apply(const Coefficients& c, UpdateBlock<V, 2>& block) {
    block.weight -= update(c, block) * c.step_size;
  }

 private:
  template <class V>
  ZEROCORE_KERNEL static V update(const Coefficients& c, const UpdateBlock<V, 2>& block) {
    return block.moment[0] * c.correction1 / (sqrt(block.moment[1] + c.inner_eps) * c.correction2 + c.eps) +
           block.weight * c.weight_decay;
  }
};

template <>
inline constexpr bool splits_across_threads<Lamb> = true;
static_assert(LayerwiseRule<Lamb>);

}  // namespace zerocore
