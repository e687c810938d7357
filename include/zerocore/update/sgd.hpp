#pragma once

#include <array>

#include <zerocore/update/update_rule.hpp>

namespace zerocore {

/// torch.optim.SGD. It keeps its one moment even while `momentum` is 0, since that can change between steps.
struct Sgd {
  struct Hyper {
    double lr = 1e-3;
    double momentum = 0;
    double weight_decay = 0;
    double dampening = 0;
    bool nesterov = false;

    void fields(Fields& fields) {
      fields.add("lr", lr, {.min = 0});
      fields.add("momentum", momentum, {.min = 0});
      fields.add("weight_decay", weight_decay, {.min = 0});
      fields.add("dampening", dampening);
      fields.add("nesterov", nesterov);
    }
  };

  struct Coefficients {
    float lr, momentum, weight_decay, intake;
    bool nesterov;
  };

  static constexpr std::array moments{Moment{"momentum_buffer"}};

  [[nodiscard]] static Coefficients prepare(const UpdateContext<Hyper>& context) {
    const Hyper& h = context.hyper;
    return {.lr = static_cast<float>(h.lr),
            .momentum = static_cast<float>(h.momentum),
            .weight_decay = static_cast<float>(h.weight_decay),
            .intake = static_cast<float>(context.step == 1 ? 1 : 1 - h.dampening),
            .nesterov = h.nesterov};
  }

  /// A constant gradient builds up a velocity of `1 / (1 - momentum)` times itself.
  [[nodiscard]] static double largest_gradient(const Hyper& h) {
    return h.momentum == 0 ? 0x1p128 : 0x1p126 * (h.momentum < 1 ? 1 - h.momentum : 0x1p-32);
  }

  template <class V>
  ZEROCORE_KERNEL static void apply(const Coefficients& c, UpdateBlock<V, 1>& block) {
    V direction = block.gradient + block.weight * c.weight_decay;
    if (c.momentum != 0) {
      V& velocity = block.moment[0];
      velocity = velocity * c.momentum + direction * c.intake;
      direction = c.nesterov ? direction + velocity * c.momentum : velocity;
    }
    block.weight = block.weight - direction * c.lr;
  }
};

template <>
inline constexpr bool splits_across_threads<Sgd> = true;
static_assert(UpdateRule<Sgd>);

}  // namespace zerocore
