#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <string>
#include <vector>

#include "moe/matrices.hpp"

namespace moe {

inline constexpr int width = 64, hidden = 128, experts = 4;

/// A residual layer that sends each token to two of its experts. A gate is the expert's probability less that of the
/// runner-up, so the output does not jump when a token changes experts, and rounding cannot send two runs apart.
///
/// Every rank gathers and commits each of its own experts, with tokens or without. All ranks then make as many calls to
/// the optimizer between two exchanges of tokens, and none waits in the one while another waits in the other.
class ExpertLayer {
 public:
  explicit ExpertLayer(const ExpertGroup& group) : group_(&group) {}

  void describe(zc::Manifest& manifest, const std::string& name) {
    router_unit_ = manifest.add_unit(name + ".router");
    router_ = manifest.add(router_unit_, {name + ".router.weight", {experts, width}});
    for (int number = 0; number < experts; ++number) {
      const std::string own = name + ".experts." + std::to_string(number);
      const zc::UnitId unit = manifest.add_unit(own, {.ranks = group_->owners(number)});
      experts_.push_back({number, unit, manifest.add(unit, {own + ".up", {hidden, width}}),
                          manifest.add(unit, {own + ".down", {width, hidden}})});
    }
  }

  Matrix forward(zc::OptimizerBase& optimizer, const Matrix& x) {
    input_ = x;
    route(softmax(x * matrix_of(optimizer, optimizer.gather(router_unit_), router_).transpose()));
    for (Expert& expert : experts_) expert.arrived = group_->send(expert.number, x(expert.tokens, Eigen::all));
    for (Expert& expert : experts_) {
      expert.leaving.resize(0, width);
      if (!optimizer.holds(expert.unit)) continue;
      const zc::Weights weights = optimizer.gather(expert.unit);
      expert.activations = (expert.arrived * matrix_of(optimizer, weights, expert.up).transpose()).array().tanh();
      expert.leaving = expert.activations * matrix_of(optimizer, weights, expert.down).transpose();
    }
    Matrix y = x;
    for (Expert& expert : experts_) {
      expert.outputs = group_->send_back(expert.number, expert.leaving, std::ssize(expert.tokens));
      y(expert.tokens, Eigen::all) += gates(expert).asDiagonal() * expert.outputs;
    }
    return y;
  }

  Matrix backward(zc::OptimizerBase& optimizer, zc::Pass& pass, const Matrix& dy) {
    Matrix d_probabilities = Matrix::Zero(dy.rows(), experts);
    for (Expert& expert : experts_) {
      const Matrix d_outputs = dy(expert.tokens, Eigen::all);
      for (Eigen::Index i = 0; i < d_outputs.rows(); ++i) {
        const int token = expert.tokens[static_cast<std::size_t>(i)];
        const float d_gate = d_outputs.row(i).dot(expert.outputs.row(i));
        d_probabilities(token, expert.number) += d_gate;
        d_probabilities(token, runners_up_(token)) -= d_gate;
      }
      expert.leaving = group_->send(expert.number, gates(expert).asDiagonal() * d_outputs);
    }
    for (Expert& expert : experts_) {
      if (optimizer.holds(expert.unit)) backward(optimizer, pass, expert);
    }
    Matrix dx = dy;
    for (const Expert& expert : experts_)
      dx(expert.tokens, Eigen::all) += group_->send_back(expert.number, expert.leaving, std::ssize(expert.tokens));

    const Eigen::VectorXf means = d_probabilities.cwiseProduct(probabilities_).rowwise().sum();
    const Matrix d_scores = probabilities_.cwiseProduct(d_probabilities.colwise() - means);
    dx += d_scores * matrix_of(optimizer, optimizer.gather(router_unit_), router_);
    zc::Gradients open = pass.open(router_unit_);
    give(optimizer, open, router_, d_scores.transpose() * input_);
    open.commit();
    return dx;
  }

 private:
  struct Expert {
    int number;
    zc::UnitId unit;
    zc::ParamId up, down;
    std::vector<int> tokens{};                   ///< Of this rank's, those that go to it.
    Matrix outputs{};                            ///< For those.
    Matrix arrived{}, activations{}, leaving{};  ///< On its owner, for the tokens of the whole group.
  };

  void route(const Matrix& probabilities) {
    probabilities_ = probabilities;
    runners_up_.resize(probabilities.rows());
    for (Expert& expert : experts_) expert.tokens.clear();
    for (int token = 0; token < probabilities.rows(); ++token) {
      std::array<int, experts> best{};
      std::iota(best.begin(), best.end(), 0);
      std::ranges::stable_sort(best, std::greater(), [&](int expert) { return probabilities(token, expert); });
      for (const int chosen : {best[0], best[1]}) experts_[static_cast<std::size_t>(chosen)].tokens.push_back(token);
      runners_up_(token) = best[2];
    }
  }

  [[nodiscard]] Eigen::VectorXf gates(const Expert& expert) const {
    Eigen::VectorXf result(std::ssize(expert.tokens));
    std::ranges::transform(expert.tokens, result.data(), [&](int token) {
      return probabilities_(token, expert.number) - probabilities_(token, runners_up_(token));
    });
    return result;
  }

  /// Turns `leaving` from the gradient of the outputs into that of the inputs. Without tokens it gives no gradient.
  static void backward(zc::OptimizerBase& optimizer, zc::Pass& pass, Expert& expert) {
    const zc::Weights weights = optimizer.gather(expert.unit);
    zc::Gradients open = pass.open(expert.unit);
    if (expert.arrived.rows() > 0) {
      const Matrix d_hidden = (expert.leaving * matrix_of(optimizer, weights, expert.down)).array() *
                              (1 - expert.activations.array().square());
      give(optimizer, open, expert.down, expert.leaving.transpose() * expert.activations);
      give(optimizer, open, expert.up, d_hidden.transpose() * expert.arrived);
      expert.leaving = d_hidden * matrix_of(optimizer, weights, expert.up);
    }
    open.commit();
  }

  const ExpertGroup* group_;
  zc::UnitId router_unit_;
  zc::ParamId router_;
  std::vector<Expert> experts_;
  Matrix input_, probabilities_;
  Eigen::VectorXi runners_up_;
};

}  // namespace moe
