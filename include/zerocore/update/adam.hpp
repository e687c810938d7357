#pragma once

#include <array>
#include <cmath>

#include <zerocore/update/update_rule.hpp>

namespace zerocore {
namespace detail {

/// For any Hyper that has Adam's five settings.
template <class Hyper>
void add_adam_fields(Fields& fields, Hyper& hyper) {
  fields.add("lr", hyper.lr, {.min = 0});
  fields.add("beta1", hyper.beta1, {.min = 0, .below = 1});
  fields.add("beta2", hyper.beta2, {.min = 0, .below = 1});
  fields.add("eps", hyper.eps, {.min = 0});
  fields.add("weight_decay", hyper.weight_decay, {.min = 0});
}

/// Adam and AdamW differ only in where the weight decay enters.
template <bool Decoupled>
struct AdamRule {
  struct Hyper {
    double lr = 1e-3;
    double beta1 = 0.9;
    double beta2 = 0.999;
    double eps = 1e-8;
    double weight_decay = Decoupled ? 1e-2 : 0;

    void fields(Fields& fields) { add_adam_fields(fields, *this); }
  };

  struct Coefficients {
    float decay, rate1, beta2, rate2, root_correction, eps, step_size;
  };

  static constexpr std::array moments{Moment{"exp_avg"}, Moment{"exp_avg_sq", true}};

  [[nodiscard]] static Coefficients prepare(const UpdateContext<Hyper>& context) {
    const Hyper& h = context.hyper;
    const auto step = static_cast<double>(context.step);
    return {.decay = static_cast<float>(Decoupled ? 1 - h.lr * h.weight_decay : h.weight_decay),
            .rate1 = static_cast<float>(1 - h.beta1),
            .beta2 = static_cast<float>(h.beta2),
            .rate2 = static_cast<float>(1 - h.beta2),
            .root_correction = static_cast<float>(std::sqrt(1 - std::pow(h.beta2, step))),
            .eps = static_cast<float>(h.eps),
            .step_size = static_cast<float>(h.lr / (1 - std::pow(h.beta1, step)))};
  }

  template <class V>
  ZEROCORE_KERNEL static void apply(const Coefficients& c, UpdateBlock<V, 2>& block) {
    V& mean = block.moment[0];
    V& square = block.moment[1];
    if constexpr (!Decoupled) block.gradient = block.gradient + block.weight * c.decay;
    mean = mean + (block.gradient - mean) * c.rate1;
    square = square * c.beta2 + block.gradient * c.rate2 * block.gradient;
    // The step has bounded the gradient, but not the decay that was added to it.
    if constexpr (!Decoupled) square = min(square, V(0x1p127F));
    // In this order, few values are in a GPU's registers during the root and the divisions.
    const V denominator = sqrt(square) / c.root_correction + c.eps;
    const V change = mean * c.step_size / denominator;
    if constexpr (Decoupled) block.weight = block.weight * c.decay;
    block.weight = block.weight - change;
  }
};

}  // namespace detail

/// torch.optim.AdamW: the decay shrinks the weight directly. `Hyper{lr, beta1, beta2, eps, weight_decay}`.
struct AdamW : detail::AdamRule<true> {};

/// torch.optim.Adam: the decay is added to the gradient. `Hyper{lr, beta1, beta2, eps, weight_decay}`.
struct Adam : detail::AdamRule<false> {};

template <>
inline constexpr bool splits_across_threads<AdamW> = true;
template <>
inline constexpr bool splits_across_threads<Adam> = true;
static_assert(UpdateRule<AdamW> && UpdateRule<Adam>);

}  // namespace zerocore
