// The rule alone. <zerocore/muon.hpp> adds the library that multiplies its matrices.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include <zerocore/update/matrix_rule.hpp>

namespace zerocore {

/// torch.optim.Muon: momentum, orthogonalised by Newton-Schulz iterations. It is for the matrices of hidden layers.
/// Give embeddings, the output layer and vectors another rule, with PerGroup.
struct Muon {
  struct Hyper {
    double lr = 1e-3;
    double weight_decay = 0.1;
    double momentum = 0.95;
    bool nesterov = true;
    /// An iteration takes each singular value s to `ns_a s + ns_b s^3 + ns_c s^5`.
    double ns_a = 3.4445;
    double ns_b = -4.775;
    double ns_c = 2.0315;
    double eps = 1e-7;
    int ns_steps = 5;
    /// Multiplies the rate by `0.2 sqrt(max(rows, columns))`, so that AdamW's rate suits it. Otherwise the factor is
    /// `sqrt(max(1, rows / columns))`.
    bool match_rms_adamw = false;

    void fields(Fields& fields) {
      fields.add("lr", lr, {.min = 0});
      fields.add("weight_decay", weight_decay, {.min = 0});
      fields.add("momentum", momentum, {.min = 0, .below = 1});
      fields.add("nesterov", nesterov);
      fields.add("ns_a", ns_a);
      fields.add("ns_b", ns_b);
      fields.add("ns_c", ns_c);
      fields.add("eps", eps, {.min = 0});
      fields.add("ns_steps", ns_steps, {.min = 1, .below = 100});
      fields.add("match_rms_adamw", match_rms_adamw);
    }
  };

  struct Coefficients {
    float lr, decay, rate;
    bool nesterov;
  };

  static constexpr std::array moments{Moment{"momentum_buffer"}};
  static constexpr int scratch_count = 3;

  [[nodiscard]] static Coefficients prepare(const UpdateContext<Hyper>& context) {
    const Hyper& h = context.hyper;
    return {static_cast<float>(h.lr), static_cast<float>(1 - h.lr * h.weight_decay), static_cast<float>(1 - h.momentum),
            h.nesterov};
  }

  template <class V>
  ZEROCORE_KERNEL static V direction(const Coefficients& c, UpdateBlock<V, 1>& block) {
    V& mean = block.moment[0];
    mean += (block.gradient - mean) * c.rate;
    return c.nesterov ? mean + (block.gradient - mean) * c.rate : mean;
  }

  static Matrices transform(const Hyper& h, MatrixWork& work, Matrices x) {
    const bool wide = x.rows() <= x.columns();  // The Gram matrix is taken along the shorter side.
    const std::int64_t side = std::min(x.rows(), x.columns());
    const Matrices gram = work.scratch(side, side), polynomial = work.scratch(side, side);
    Matrices next = work.scratch(x.rows(), x.columns());
    work.normalize(x, 1, h.eps);
    for (int step = 1; step <= h.ns_steps; ++step) {
      work.multiply(gram, wide ? x : x.transposed(), wide ? x.transposed() : x, {});
      work.multiply(polynomial, gram, gram, {h.ns_c, gram, h.ns_b});
      const double scale = step == h.ns_steps ? rate_factor(h, x) : 1;
      work.multiply(next, wide ? polynomial : x, wide ? x : polynomial, {scale, x, scale * h.ns_a});
      std::swap(x, next);
    }
    return x;
  }

  template <class V>
  ZEROCORE_KERNEL static void apply(const Coefficients& c, UpdateBlock<V, 1>& block, const V& result) {
    block.weight = block.weight * c.decay - result * c.lr;
  }

 private:
  static double rate_factor(const Hyper& h, const Matrices& x) {
    const auto rows = static_cast<double>(x.rows()), columns = static_cast<double>(x.columns());
    return h.match_rms_adamw ? 0.2 * std::sqrt(std::max(rows, columns)) : std::sqrt(std::max(1.0, rows / columns));
  }
};

template <>
inline constexpr bool splits_across_threads<Muon> = true;
static_assert(MatrixRule<Muon>);

}  // namespace zerocore
