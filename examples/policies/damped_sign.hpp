#pragma once

#include <array>
#include <cmath>

#include <zerocore/update/matrix_rule.hpp>

/// A matrix rule, made up to show the interface. It takes the gradient's signs, damps their strongest singular
/// directions, and moves the weights by `lr` in root mean square. It keeps no moment.
struct DampedSign {
  struct Hyper {
    double lr = 1e-3;
    double damping = 0.5;

    void fields(zerocore::Fields& fields) {
      fields.add("lr", lr, {.min = 0});
      fields.add("damping", damping, {.min = 0, .below = 1});
    }
  };

  struct Coefficients {
    float lr;
  };

  static constexpr std::array<zerocore::Moment, 0> moments{};
  static constexpr int scratch_count = 2;

  static Coefficients prepare(const zerocore::UpdateContext<Hyper>& context) { return {float(context.hyper.lr)}; }

  template <class V>
  ZEROCORE_KERNEL static V direction(const Coefficients&, zerocore::UpdateBlock<V, 0>& block) {
    return select(abs(block.gradient) > 0.0F, copysign(V(1.0F), block.gradient), 0.0F);
  }

  /// Each singular value s of the normalised matrix becomes `s - damping * s^3`.
  static zerocore::Matrices transform(const Hyper& h, zerocore::MatrixWork& work, const zerocore::Matrices& x) {
    const bool wide = x.rows() <= x.columns();
    const zerocore::Matrices gram = wide ? work.scratch(x.rows(), x.rows()) : work.scratch(x.columns(), x.columns());
    const zerocore::Matrices damped = work.scratch(x.rows(), x.columns());
    work.normalize(x, 1, 0);
    work.multiply(gram, wide ? x : x.transposed(), wide ? x.transposed() : x, {});
    work.multiply(damped, wide ? gram : x, wide ? x : gram, {.scale = -h.damping, .addend = x});
    work.normalize(damped, std::sqrt(double(x.rows() * x.columns())), 0);
    return damped;
  }

  template <class V>
  ZEROCORE_KERNEL static void apply(const Coefficients& c, zerocore::UpdateBlock<V, 0>& block, const V& result) {
    block.weight -= result * c.lr;
  }
};

static_assert(zerocore::MatrixRule<DampedSign>);
