#pragma once

#include <exception>
#include <memory>

#include <zerocore/handles/kept_weights.hpp>

namespace zerocore {

/// A step whose gradient has been measured, and which has changed nothing yet. Every rank must `apply` or `skip` it.
/// Dropping it is a skip, which the other ranks hear of at this rank's next call. If that skip is one too many, the
/// next call throws TrainingStalled.
class PreparedStep : detail::Handle<PreparedStep> {
 public:
  /// Use ShardedOptimizer::prepare_step.
  explicit PreparedStep(const std::shared_ptr<detail::Engine>& engine)
      : Handle(engine), preview_(engine->stepper.record()) {}

  PreparedStep(PreparedStep&&) noexcept = default;
  PreparedStep& operator=(PreparedStep&&) noexcept = default;
  ~PreparedStep() { end(); }

  /// The result that the step will have if no rank skips it.
  [[nodiscard]] const StepResult& preview() const& { return preview_; }
  [[nodiscard]] StepResult preview() const&& { return preview_; }
  [[nodiscard]] double grad_norm() const { return preview_.grad_norm(); }

  StepResult apply() { return conclude("apply()", false); }

  /// Vetoes the step on all ranks. One that overflowed or was discarded stays so: the scaler must still back off.
  StepResult skip() { return conclude("skip()", true); }

 private:
  friend Handle;

  StepResult conclude(const char* call, bool vetoing) {
    const std::shared_ptr<detail::Engine> owner = engine(call);
    const detail::Occupancy::Call inside(owner->context.occupancy);
    owner->require_no_weights(call);
    try {
      const auto act = [&] { return owner->run([&] { return owner->stepper.conclude(vetoing); }); };
      StepResult result = preview_.applied() ? detail::changing_weights(owner, act) : act();
      detach();
      return result;
    } catch (...) {
      if (!owner->stepper.is_prepared()) detach();
      throw;
    }
  }

  void drop(detail::Engine& owner) const noexcept {
    owner.drop_prepared_step(std::uncaught_exceptions() > exceptions_);
  }

  StepResult preview_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace zerocore
