#pragma once

#include <algorithm>
#include <exception>

namespace zerocore {
namespace detail {

using Optimizers = std::vector<std::reference_wrapper<OptimizerBase>>;

inline void require_one_norm(const Optimizers& optimizers) {
  const auto norm_of = [](const OptimizerBase& optimizer) { return core_of(optimizer).policies().norm->state().type; };
  for (const OptimizerBase& optimizer : optimizers) {
    if (norm_of(optimizer) == norm_of(optimizers.front())) continue;
    fail<UsageError>("step_together() needs optimizers with one kind of norm, but was given ",
                     norm_of(optimizers.front()), " and ", norm_of(optimizer));
  }
}

/// All their steps are prepared, and finite.
inline void clip_by_joint_norm(const Optimizers& optimizers) {
  const Composition& policies = core_of(optimizers.front()).policies();
  double total = 0;
  for (const OptimizerBase& optimizer : optimizers) {
    total = policies.norm->combine(total, core_of(optimizer).partial_norm());
  }
  for (const OptimizerBase& optimizer : optimizers) {
    core_of(optimizer).set_grad_norm(policies.norm->finish(total));
  }
}

}  // namespace detail

ZEROCORE_DETAIL_RARE_CORE std::vector<StepResult> step_together(
    const std::vector<std::reference_wrapper<OptimizerBase>>& optimizers, const StepOptions& options) {
  detail::require_one_norm(optimizers);
  std::exception_ptr failure;  // Every step is ended first, so that the optimizers stay in step with each other.
  const auto attempt = [&](const auto& call) {
    try {
      call();
    } catch (const CommError&) {
      throw;
    } catch (const Error&) {
      if (!failure) failure = std::current_exception();
    }
  };

  std::vector<PreparedStep> steps;
  for (OptimizerBase& optimizer : optimizers) attempt([&] { steps.push_back(optimizer.prepare_step(options)); });
  bool applying =
      !failure && std::ranges::all_of(steps, [](const PreparedStep& step) { return step.preview().applied(); });
  if (applying && !steps.empty()) detail::clip_by_joint_norm(optimizers);

  std::vector<StepResult> results;
  for (PreparedStep& step : steps) {
    attempt([&] { results.push_back(applying ? step.apply() : step.skip()); });
    applying = applying && !failure;
  }
  if (failure) std::rethrow_exception(failure);
  return results;
}

}  // namespace zerocore
