// The rule alone. <zerocore/muon.hpp> adds the library that multiplies its matrices.
#pragma once

#include <zerocore/update/muon.hpp>

namespace zerocore {

/// NorMuon (Li et al., 2025). It divides each row of Muon's update by the root of a running mean of its squares, and
/// then gives the matrix its former norm, so that no neuron takes much larger steps than the others.
struct NorMuon : Muon {
  /// Muon's, in the same order, and the decay of that mean.
  struct Hyper {
    double lr = 1e-3;
    double weight_decay = 0.1;
    double momentum = 0.95;
    bool nesterov = true;
    double ns_a = 3.4445;
    double ns_b = -4.775;
    double ns_c = 2.0315;
    double eps = 1e-7;
    int ns_steps = 5;
    bool match_rms_adamw = false;
    bool polar_express = false;
    double beta2 = 0.95;

    void fields(Fields& fields) {
      add_muon_fields(*this, fields);
      fields.add("beta2", beta2, {.min = 0, .below = 1});
    }
  };

  static constexpr Moment row_moment{"second_momentum_buffer", true};

  [[nodiscard]] static Coefficients prepare(const UpdateContext<Hyper>& context) {
    return coefficients_for(context.hyper);
  }

  static Matrices transform(const Hyper& h, MatrixWork& work, const Matrices& x) {
    const Matrices result = orthogonalised(h, work, x, 1);
    work.normalize_rows(result, {h.beta2, 1e-10, rate_factor(h, x)});
    return result;
  }
};

template <>
struct detail::KernelsOf<NorMuon> {
  using Type = Muon;
};
static_assert(MatrixRule<NorMuon>);

}  // namespace zerocore
