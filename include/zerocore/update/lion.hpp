#pragma once

#include <array>

#include <zerocore/update/update_rule.hpp>

namespace zerocore {

/// Lion (Chen et al., 2023): every weight moves by the same amount, against the sign of a running mean. It keeps one
/// moment, and wants a rate several times smaller than AdamW's.
struct Lion {
  struct Hyper {
    double lr = 1e-4;
    double beta1 = 0.9;
    double beta2 = 0.99;
    double weight_decay = 0;

    void fields(Fields& fields) {
      fields.add("lr", lr, {.min = 0});
      fields.add("beta1", beta1, {.min = 0, .below = 1});
      fields.add("beta2", beta2, {.min = 0, .below = 1});
      fields.add("weight_decay", weight_decay, {.min = 0});
    }
  };

  struct Coefficients {
    float lr, decay, rate1, rate2;
  };

  static constexpr std::array moments{Moment{"exp_avg"}};

  [[nodiscard]] static Coefficients prepare(const UpdateContext<Hyper>& context) {
    const Hyper& h = context.hyper;
    return {static_cast<float>(h.lr), static_cast<float>(1 - h.lr * h.weight_decay), static_cast<float>(1 - h.beta1),
            static_cast<float>(1 - h.beta2)};
  }

  template <class V>
  ZEROCORE_KERNEL static void apply(const Coefficients& c, UpdateBlock<V, 1>& block) {
    V& mean = block.moment[0];
    const V change = block.gradient - mean;
    const V direction = mean + change * c.rate1;
    block.weight = block.weight * c.decay - select(abs(direction) > 0.0F, copysign(V(c.lr), direction), 0.0F);
    mean += change * c.rate2;
  }
};

template <>
inline constexpr bool splits_across_threads<Lion> = true;
static_assert(UpdateRule<Lion>);

}  // namespace zerocore
