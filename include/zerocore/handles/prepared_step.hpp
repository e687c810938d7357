#pragma once

#include <exception>
#include <memory>
#include <utility>

#include <zerocore/handles/handle.hpp>

namespace zerocore {

/// A step whose gradient has been measured, and which has changed nothing yet. Every rank must `apply` or `skip` it.
/// Dropping it is a skip, which the other ranks hear of at this rank's next call. If that skip is one too many, the
/// next call throws TrainingStalled.
class PreparedStep : detail::Handle<PreparedStep> {
 public:
  /// Use ShardedOptimizer::prepare_step.
  PreparedStep(const std::shared_ptr<detail::Core>& core, const StepResult& preview)
      : Handle(core), preview_(preview) {}

  PreparedStep(PreparedStep&&) noexcept = default;
  PreparedStep& operator=(PreparedStep&&) noexcept = default;
  ~PreparedStep() { end(); }

  /// The result that the step will have if no rank skips it.
  [[nodiscard]] const StepResult& preview() const& { return preview_; }
  [[nodiscard]] StepResult preview() const&& { return preview_; }
  [[nodiscard]] double grad_norm() const { return preview_.grad_norm(); }

  /// Multiplies the gradient, as clipping of your own does. All ranks must give the same factor, or `apply` throws.
  /// `max_grad_norm` then clips the product. The reported norms stay as they are.
  void scale(double factor) { core("scale()")->scale_prepared_gradient(factor); }

  StepResult apply() { return conclude("apply()", false); }

  /// Vetoes the step on all ranks. One that overflowed or was discarded stays so: the scaler must still back off.
  StepResult skip() { return conclude("skip()", true); }

 private:
  friend Handle;

  StepResult conclude(const char* call, bool vetoing) {
    const std::shared_ptr<detail::Core> owner = core(call);
    const detail::ThreadGate::Call inside(owner->gate());
    try {
      StepResult result = owner->conclude_step(call, vetoing);
      detach();
      return result;
    } catch (...) {
      if (!owner->is_prepared()) detach();
      throw;
    }
  }

  void drop(detail::Core& owner) const noexcept { owner.drop_prepared_step(std::uncaught_exceptions() > exceptions_); }

  StepResult preview_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace zerocore
