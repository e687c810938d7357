// The rule alone. <zerocore/muon.hpp> adds the library that multiplies its matrices.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <vector>

#include <zerocore/update/newton_schulz.hpp>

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
    /// Gives each iteration its own coefficients, those of Polar Express, in place of the three above.
    bool polar_express = false;

    void fields(Fields& fields) { add_muon_fields(*this, fields); }
  };

  struct Coefficients {
    float lr, decay, rate;
    bool nesterov;
  };

  static constexpr std::array moments{Moment{"momentum_buffer"}};
  static constexpr int scratch_count = detail::NewtonSchulz::scratch_count;

  [[nodiscard]] static Coefficients prepare(const UpdateContext<Hyper>& context) {
    return coefficients_for(context.hyper);
  }

  template <class V>
  ZEROCORE_KERNEL static V direction(const Coefficients& c, UpdateBlock<V, 1>& block) {
    V& mean = block.moment[0];
    mean += (block.gradient - mean) * c.rate;
    return c.nesterov ? mean + (block.gradient - mean) * c.rate : mean;
  }

  static Matrices transform(const Hyper& h, MatrixWork& work, const Matrices& x) {
    return orthogonalised(h, work, x, rate_factor(h, x));
  }

  template <class V>
  ZEROCORE_KERNEL static void apply(const Coefficients& c, UpdateBlock<V, 1>& block, const V& result) {
    block.weight = block.weight * c.decay - result * c.lr;
  }

 protected:
  template <class H>
  static void add_muon_fields(H& h, Fields& fields) {
    fields.add("lr", h.lr, {.min = 0});
    fields.add("weight_decay", h.weight_decay, {.min = 0});
    fields.add("momentum", h.momentum, {.min = 0, .below = 1});
    fields.add("nesterov", h.nesterov);
    fields.add("ns_a", h.ns_a);
    fields.add("ns_b", h.ns_b);
    fields.add("ns_c", h.ns_c);
    fields.add("eps", h.eps, {.min = 0});
    fields.add("ns_steps", h.ns_steps, {.min = 1, .below = 100});
    fields.add("match_rms_adamw", h.match_rms_adamw);
    fields.add("polar_express", h.polar_express);
  }

  template <class H>
  static Coefficients coefficients_for(const H& h) {
    return {static_cast<float>(h.lr), static_cast<float>(1 - h.lr * h.weight_decay), static_cast<float>(1 - h.momentum),
            h.nesterov};
  }

  template <class H>
  static Matrices orthogonalised(const H& h, MatrixWork& work, const Matrices& x, double scale) {
    std::vector<detail::Quintic> iterations(detail::to_size(h.ns_steps), {h.ns_a, h.ns_b, h.ns_c});
    for (std::size_t i = 0; h.polar_express && i < iterations.size(); ++i)
      iterations[i] = detail::polar_express_iteration(i);
    work.normalize(x, h.polar_express ? 1 / detail::polar_express_margin : 1, h.eps);
    return detail::NewtonSchulz(work, x).run(iterations, scale);
  }

  template <class H>
  static double rate_factor(const H& h, const Matrices& x) {
    const auto rows = static_cast<double>(x.rows()), columns = static_cast<double>(x.columns());
    return h.match_rms_adamw ? 0.2 * std::sqrt(std::max(rows, columns)) : std::sqrt(std::max(1.0, rows / columns));
  }
};

template <>
inline constexpr bool splits_across_threads<Muon> = true;
static_assert(MatrixRule<Muon>);

}  // namespace zerocore
