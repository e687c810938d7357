// Muon, NorMuon, LAMB and AdamW from their papers and PyTorch's documentation: unsharded, and in double.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <variant>
#include <vector>

#include <zerocore/update/nor_muon.hpp>

#include "rules/polar_express.hpp"
#include "rules/problem.hpp"

namespace rules {

using Exact = std::vector<double>;
using Rules = zc::PerGroup<zc::Muon, zc::AdamW, zc::Lamb, zc::NorMuon>;
using Options = zc::Options<Rules::Hyper>;

/// The chunks are small, so that the matrices take several waves. AdamW's eps is large, since a gradient that sums to
/// zero would otherwise turn the rounding of a mean over three ranks into a whole step.
inline Options usual_options() {
  return {
      .groups = {zc::Muon::Hyper{.lr = 0.02}, zc::AdamW::Hyper{.lr = 0.01, .eps = 1e-3}, zc::Lamb::Hyper{.lr = 0.03},
                 zc::Muon::Hyper{.lr = 0.01,
                                 .momentum = 0.8,
                                 .nesterov = false,
                                 .ns_steps = 4,
                                 .match_rms_adamw = true,
                                 .polar_express = true},
                 zc::NorMuon::Hyper{.lr = 0.02, .beta2 = 0.8}},
      .max_grad_norm = 20,
      .chunk_bytes = 1024,
      .threads = 1,
      .timeout = zc::Seconds(60),
      .fp32_matrices = true};
}

inline double norm_of(const Exact& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

struct Matrix {
  std::size_t rows, columns;
  Exact values = Exact(rows * columns);

  [[nodiscard]] Matrix transposed() const {
    Matrix result{columns, rows};
    for (std::size_t i = 0; i < values.size(); ++i) result.values[i % columns * rows + i / columns] = values[i];
    return result;
  }
  Matrix operator*(const Matrix& other) const {
    Matrix result{rows, other.columns};
    for (std::size_t i = 0; i < result.values.size(); ++i) {
      for (std::size_t k = 0; k < columns; ++k)
        result.values[i] +=
            values[i / other.columns * columns + k] * other.values[k * other.columns + i % other.columns];
    }
    return result;
  }
};

template <class Hyper>
Matrix orthogonalised(const Hyper& h, Matrix x) {
  const double norm = std::max(norm_of(x.values), h.eps) * (h.polar_express ? 1.01 : 1);
  for (double& value : x.values) value /= norm;
  for (const auto& [a, b, c] :
       h.polar_express ? polar_express(h.ns_steps)
                       : std::vector(static_cast<std::size_t>(h.ns_steps), Quintic{h.ns_a, h.ns_b, h.ns_c})) {
    const Matrix gram = x * x.transposed(), cube = gram * x, fifth = gram * cube;
    for (std::size_t i = 0; i < x.values.size(); ++i)
      x.values[i] = a * x.values[i] + b * cube.values[i] + c * fifth.values[i];
  }
  return x;
}

class Reference {
 public:
  struct Param {
    Exact first, weight, mean, square, average, gradient;
    int steps = 0;
    Exact rows{};  ///< NorMuon's mean squares.
  };

  Reference(const Problem& problem, Options options, int ranks, int steps) : options_(std::move(options)) {
    for (std::size_t p = 0; p < problem.specs.size(); ++p) {
      Exact weights(problem.size(p)), zeros = weights;
      for (std::size_t i = 0; i < weights.size(); ++i) weights[i] = Problem::noise(p, i);
      params.push_back({weights, weights, zeros, zeros, weights, {}});
    }
    for (int step = 1; step <= steps; ++step) take_step(problem, ranks, step);
  }

  /// Each parameter's change must be the reference's, within a share of its norm.
  void check(const std::vector<Values>& found, double share, Exact Param::*field = &Param::weight) const {
    for (std::size_t p = 0; p < params.size(); ++p) {
      Exact error(found[p].size()), change = error;
      for (std::size_t i = 0; i < error.size(); ++i) {
        error[i] = double{found[p][i]} - (params[p].*field)[i];
        change[i] = (params[p].*field)[i] - params[p].first[i];
      }
      CHECK_MESSAGE(norm_of(error) <= share * norm_of(change), "parameter ", p);
    }
  }

  std::vector<Param> params;

 private:
  void take_step(const Problem& problem, int ranks, int step) {
    double squares = 0;
    for (std::size_t p = 0; p < params.size(); ++p) {
      Exact& sum = params[p].gradient = {};
      for (int turn = 0; turn < ranks * problem.passes; ++turn) {
        if (!problem.uses(p, step, turn % ranks)) continue;
        const Values given = problem.gradient(p, step, turn % ranks, turn / ranks);
        sum.resize(given.size());
        for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += double{given[i]} / ranks;
      }
      squares += std::pow(norm_of(sum), 2);
    }
    const double clip = std::min(1.0, options_.max_grad_norm.value_or(1e30) / (std::sqrt(squares) + 1e-6));
    for (std::size_t p = 0; p < params.size(); ++p) {
      Param& param = params[p];
      if (param.gradient.empty()) continue;
      Exact clipped = param.gradient;
      for (double& value : clipped) value *= clip;
      ++param.steps;
      const zc::ParamSpec& spec = problem.specs[p];
      std::visit([&](const auto& hyper) { update(hyper, spec, param, clipped); },
                 options_.groups[static_cast<std::size_t>(spec.group)]);
    }
    const double decay = options_.average_decay.value_or(0);
    for (Param& param : params) {
      for (std::size_t i = 0; i < param.weight.size(); ++i)
        param.average[i] = decay * param.average[i] + (1 - decay) * param.weight[i];
    }
  }

  /// AdamW, or LAMB.
  template <class Hyper>
  static void update(const Hyper& h, const zc::ParamSpec&, Param& param, const Exact& gradient) {
    Exact change(gradient.size());
    for (std::size_t i = 0; i < change.size(); ++i) {
      param.mean[i] = h.beta1 * param.mean[i] + (1 - h.beta1) * gradient[i];
      param.square[i] = h.beta2 * param.square[i] + (1 - h.beta2) * gradient[i] * gradient[i];
      const double root = std::sqrt(param.square[i] / (1 - std::pow(h.beta2, param.steps)));
      change[i] =
          param.mean[i] / (1 - std::pow(h.beta1, param.steps)) / (root + h.eps) + h.weight_decay * param.weight[i];
    }
    const double trust = std::same_as<Hyper, zc::Lamb::Hyper> ? norm_of(param.weight) / norm_of(change) : 1;
    for (std::size_t i = 0; i < change.size(); ++i) param.weight[i] -= h.lr * trust * change[i];
  }

  /// Muon, or NorMuon.
  template <class Hyper>
  requires requires(Hyper h) { h.ns_steps; }
  static void update(const Hyper& h, const zc::ParamSpec& spec, Param& param, const Exact& gradient) {
    std::size_t first = 0, first_row = 0;
    for (const auto& shape :
         spec.matrices.empty() ? std::vector<zc::MatrixShape>{{spec.shape[0], spec.shape[1]}} : spec.matrices) {
      const auto rows = static_cast<double>(shape.rows), columns = static_cast<double>(shape.columns);
      const double rate = h.lr * (h.match_rms_adamw ? 0.2 * std::sqrt(std::max(rows, columns))
                                                    : std::sqrt(std::max(1.0, rows / columns)));
      for (std::int64_t n = 0; n < shape.count; ++n) {
        Matrix x{static_cast<std::size_t>(shape.rows), static_cast<std::size_t>(shape.columns)};
        const std::size_t pitch = spec.along_columns ? static_cast<std::size_t>(spec.shape[1]) : x.columns;
        const auto at = [&](std::size_t i) { return first + i / x.columns * pitch + i % x.columns; };
        for (std::size_t i = 0; i < x.values.size(); ++i) {
          double& mean = param.mean[at(i)];
          mean = h.momentum * mean + (1 - h.momentum) * gradient[at(i)];
          x.values[i] = h.nesterov ? h.momentum * mean + (1 - h.momentum) * gradient[at(i)] : mean;
        }
        x = orthogonalised(h, x);
        if constexpr (requires { h.beta2; }) normalize_rows(x, h.beta2, param.rows, first_row);
        for (std::size_t i = 0; i < x.values.size(); ++i)
          param.weight[at(i)] = param.weight[at(i)] * (1 - h.lr * h.weight_decay) - rate * x.values[i];
        first += spec.along_columns ? x.columns : x.values.size();
        first_row += x.rows;
      }
    }
  }

  static void normalize_rows(Matrix& x, double beta2, Exact& means, std::size_t first) {
    means.resize(std::max(means.size(), first + x.rows));
    const double before = norm_of(x.values);
    for (std::size_t row = 0; row < x.rows; ++row) means[first + row] *= beta2;
    for (std::size_t i = 0; i < x.values.size(); ++i)
      means[first + i / x.columns] += (1 - beta2) * x.values[i] * x.values[i] / static_cast<double>(x.columns);
    for (std::size_t i = 0; i < x.values.size(); ++i) x.values[i] /= std::sqrt(means[first + i / x.columns]) + 1e-10;
    const double after = norm_of(x.values);
    for (double& value : x.values) value *= before / after;
  }

  Options options_;
};

}  // namespace rules
