#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include <zerocore/update/matrix_rule.hpp>

namespace zerocore::detail {

/// One iteration, which takes each singular value s to `a s + b s^3 + c s^5`.
struct Quintic {
  double a, b, c;
};

/// Polar Express (Amsel et al., 2025): each quintic is the closest to 1 on the range that the last has left, from
/// [0.001, 1] on. Rounding may leave a value above that range, so the input and each argument are divided by this.
inline constexpr double polar_express_margin = 1.01;

inline Quintic polar_express_iteration(std::size_t number) {
  constexpr std::array<Quintic, 7> first{{{8.28721201814563, -23.595886519098837, 17.300387312530933},
                                          {4.107059111542203, -2.9478499167379106, 0.5448431082926601},
                                          {3.9486908534822946, -2.908902115962949, 0.5518191394370137},
                                          {3.3184196573706015, -2.488488024314874, 0.51004894012372},
                                          {2.300652019954817, -1.6689039845747493, 0.4188073119525673},
                                          {1.891301407787398, -1.2679958271945868, 0.37680408948524835},
                                          {1.8750014808534479, -1.2500016453999487, 0.3750001645474248}}};
  if (number >= first.size()) return {1.875, -1.25, 0.375};
  constexpr double m = polar_express_margin;
  return {first[number].a / m, first[number].b / (m * m * m), first[number].c / (m * m * m * m * m)};
}

/// Iterates on matrices whose norm is at most 1. With R = X Xᵀ along the shorter side, an iteration is X ← A X, where
/// A = a I + b R + c R². All of those are symmetric.
class NewtonSchulz {
 public:
  static constexpr int scratch_count = 3;

  NewtonSchulz(MatrixWork& work, const Matrices& x)
      : work_(work),
        x_(x),
        next_(work.scratch(x.rows(), x.columns())),
        r_(work.scratch(side(), side())),
        a_(work.scratch(side(), side())) {}

  /// The result is multiplied by `scale`.
  Matrices run(std::span<const Quintic> iterations, double scale) {
    // In bf16, R has too few bits to stand for X through several iterations: at a condition of 100 the result is 13%
    // off, and not 3%. A matrix that is nearly square saves nothing by it.
    if (work_.in_fp32() && 2 * round_up(side() * side(), element_alignment) <= x_.rows() * x_.columns())
      return on_gram_matrix(iterations, scale);
    for (const Quintic& each : iterations) {
      const double factor = &each == &iterations.back() ? scale : 1;
      take_gram_matrix();
      work_.multiply(a_, r_, r_, {.scale = each.c, .addend = r_, .addend_scale = each.b, .symmetric = true});
      multiply_by(a_, {factor, x_, factor * each.a});
    }
    return x_;
  }

 private:
  /// Several iterations multiply X once, by the product Q of their A's, since the next R is A R A. Those also magnify
  /// the negative eigenvalues that rounding gives R, so it is taken anew from X after two of them, and then after each
  /// three.
  Matrices on_gram_matrix(std::span<const Quintic> left, double scale) {
    Matrices q = work_.scratch(side(), side()), spare = work_.scratch(side(), side());
    for (std::size_t together = 2; !left.empty(); together = 3) {
      const std::size_t count = std::min(together, left.size());
      take_gram_matrix();
      for (std::size_t i = 0; i < count; ++i) {
        const Matrices a = i == 0 ? q : a_;
        work_.multiply(a, r_, r_, {left[i].c, r_, left[i].b, true, left[i].a});
        if (i > 0) {
          work_.multiply(spare, q, a, {.symmetric = true});
          std::swap(q, spare);
        }
        if (i + 1 == count) break;
        work_.multiply(spare, r_, a, {.symmetric = true});
        work_.multiply(r_, a, spare, {.symmetric = true});
      }
      left = left.subspan(count);
      multiply_by(q, {.scale = left.empty() ? scale : 1});
    }
    return x_;
  }

  [[nodiscard]] bool wide() const { return x_.rows() <= x_.columns(); }
  [[nodiscard]] std::int64_t side() const { return std::min(x_.rows(), x_.columns()); }

  void take_gram_matrix() {
    work_.multiply(r_, wide() ? x_ : x_.transposed(), wide() ? x_.transposed() : x_, {.symmetric = true});
  }

  void multiply_by(const Matrices& square, const MatrixWork::Product& product) {
    work_.multiply(next_, wide() ? square : x_, wide() ? x_ : square, product);
    std::swap(x_, next_);
  }

  MatrixWork& work_;
  Matrices x_, next_, r_, a_;
};

}  // namespace zerocore::detail
