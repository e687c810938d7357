#pragma once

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

    void fields(Fields& fields) { detail::add_adam_fields(fields, *this); }
  };

  struct Coefficients {
    float rate1, beta2, rate2, correction1, correction2, eps, weight_decay, step_size;
  };

  static constexpr std::array moments{Moment{"exp_avg"}, Moment{"exp_avg_sq", true}};
  static constexpr std::size_t norm_count = 2;

  [[nodiscard]] static Coefficients prepare(const UpdateContext<Hyper>& context) {
    const Hyper& h = context.hyper;
    const auto step = static_cast<double>(context.step);
    return {.rate1 = static_cast<float>(1 - h.beta1),
            .beta2 = static_cast<float>(h.beta2),
            .rate2 = static_cast<float>(1 - h.beta2),
            .correction1 = static_cast<float>(1 / (1 - std::pow(h.beta1, step))),
            .correction2 = static_cast<float>(1 / std::sqrt(1 - std::pow(h.beta2, step))),
            .eps = static_cast<float>(h.eps),
            .weight_decay = static_cast<float>(h.weight_decay),
            .step_size = static_cast<float>(h.lr)};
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
    if (weights > 0 && update > 0) c.step_size = static_cast<float>(double{c.step_size} * weights / update);
  }

  template <class V>
  ZEROCORE_KERNEL static void apply(const Coefficients& c, UpdateBlock<V, 2>& block) {
    block.weight -= update(c, block) * c.step_size;
  }

 private:
  template <class V>
  ZEROCORE_KERNEL static V update(const Coefficients& c, const UpdateBlock<V, 2>& block) {
    return block.moment[0] * c.correction1 / (sqrt(block.moment[1]) * c.correction2 + c.eps) +
           block.weight * c.weight_decay;
  }
};

template <>
inline constexpr bool splits_across_threads<Lamb> = true;
static_assert(LayerwiseRule<Lamb>);

}  // namespace zerocore
