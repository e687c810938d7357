#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "binding.hpp"

namespace binding {

/// The time from a step's first backward pass to its end, as a PyTorch script spends it: it may take the gradients'
/// norms, multiply the gradients, and drop them. The first of those prepares the step.
class PendingStep {
 public:
  explicit PendingStep(zc::OptimizerBase& optimizer) : optimizer_(optimizer) {}

  /// Until the step is prepared, a rank cannot know which gradients the others have, so it answers for all.
  [[nodiscard]] bool has_gradient(zc::ParamId param) const {
    if (optimizer_.frozen(param)) return false;
    if (prepared_) return !std::ranges::binary_search(prepared_->preview().without_gradient(), param);
    return optimizer_.ranks() > 1 ? core().has_committed() : core().has_gradient(param);
  }

  double norm(zc::ParamId param) {
    const zc::StepResult& preview = prepare().preview();
    if (!preview.applied()) return std::ranges::count(preview.non_finite(), param) > 0 ? infinity : 0;
    return preview.grad_norm(param) * factors_[param.index()];
  }

  /// A step that will be skipped has kept no values. It gives one for all elements, as `norm` does.
  std::vector<float> read(zc::ParamId param) {
    std::vector<float> values = prepare().preview().applied() ? optimizer_.read_gradient(param) : std::vector<float>();
    for (float& value : values) value *= static_cast<float>(factors_[param.index()]);
    values.resize(zc::detail::to_size(optimizer_.manifest().whole_size(param)),
                  norm(param) == infinity ? static_cast<float>(infinity) : 0);
    return values;
  }

  void multiply(zc::ParamId param, double factor) {
    prepare();
    factors_[param.index()] *= factor;
  }

  /// The result's norm is to be multiplied by the second value.
  std::pair<zc::StepResult, double> apply(double gradient_factor) {
    if (!prepared_) return {optimizer_.step({gradient_factor}), 1};
    try {
      if (prepared_->preview().applied()) prepared_->scale(common_factor() * gradient_factor);
    } catch (const zc::UsageError&) {
      discard();
      throw;
    }
    return {std::exchange(prepared_, std::nullopt)->apply(), gradient_factor};
  }

  zc::StepResult discard() {
    return prepared_ ? std::exchange(prepared_, std::nullopt)->skip() : optimizer_.discard_gradients();
  }

  /// It is collective only where there is something to drop. After a pass that failed, it stands in for the step that
  /// the other ranks take.
  void zero_grad() {
    if (!prepared_ && !core().has_abandoned()) {
      if (!core().has_committed()) return;
      core().collectively("zero_grad() with gradients pending", zc::detail::Purpose::other, [] {});
    }
    discard();
  }

 private:
  static constexpr double infinity = std::numeric_limits<double>::infinity();

  [[nodiscard]] zc::detail::Core& core() const { return zc::detail::core_of(optimizer_); }

  zc::PreparedStep& prepare() {
    if (prepared_) return *prepared_;
    if (!core().has_committed()) throw zc::UsageError("this .grad belongs to a step that has ended");
    factors_.assign(optimizer_.manifest().parameter_count(), 1);
    return prepared_.emplace(optimizer_.prepare_step({.parameter_norms = true}));
  }

  [[nodiscard]] double common_factor() const {
    std::optional<zc::ParamId> first;
    for (std::size_t index = 0; index < factors_.size(); ++index) {
      const zc::ParamId param(index);
      if (!has_gradient(param)) continue;
      if (!first) first = param;
      if (factors_[index] == factors_[first->index()]) continue;
      zc::detail::fail<zc::UsageError>("the gradient of ", zc::detail::Quoted{optimizer_.manifest().name(*first)},
                                       " was multiplied by ", factors_[first->index()], " and that of ",
                                       zc::detail::Quoted{optimizer_.manifest().name(param)}, " by ", factors_[index],
                                       ", but all must be clipped or scaled alike. This step's gradients were dropped");
    }
    return first ? factors_[first->index()] : 1;
  }

  zc::OptimizerBase& optimizer_;
  std::optional<zc::PreparedStep> prepared_;
  std::vector<double> factors_;
};

}  // namespace binding
