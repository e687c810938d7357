// Core's calls that make up a step: passes, gradients, and the step itself.
#pragma once

#include <memory>
#include <optional>
#include <utility>

#include <zerocore/core/core.hpp>
#include <zerocore/engine/argument_checks.hpp>
#include <zerocore/engine/engine.hpp>
#include <zerocore/handles/gradients.hpp>

namespace zerocore::detail {

ZEROCORE_DETAIL_CORE void Core::settle(std::string_view call) const { engine_->settle(call); }

ZEROCORE_DETAIL_CORE float Core::loss_scale() const {
  if (engine_->queue && !policies().scaler->is_constant()) settle("loss_scale()");
  return engine_->step.loss_scale;
}

ZEROCORE_DETAIL_CORE std::int64_t Core::step_count(ParamId param) const {
  return manifest().spec(param).trainable ? progress().steps[param.index()] : 0;
}

ZEROCORE_DETAIL_CORE std::int64_t Core::applied_steps() const { return progress().applied_steps; }

ZEROCORE_DETAIL_CORE bool Core::frozen(ParamId param) const {
  return !manifest().spec(param).trainable || engine_->progress.frozen.contains(param.index());
}

ZEROCORE_DETAIL_RARE_CORE void Core::set_frozen(const char* call, ParamId param, bool freezing) {
  if (!manifest().spec(param).trainable) {
    if (freezing) return;
    fail<UsageError>("parameter ", Quoted{manifest().name(param)},
                     " has trainable = false, so it cannot be unfrozen: declare it trainable, and freeze() it until "
                     "it is to train");
  }
  engine_->run(allowed::freeze, call, [&] {
    if (engine_->step.committed) fail<UsageError>(call, " was called with gradients pending: step() first");
    freezing ? engine_->progress.frozen.insert(param.index()) : engine_->progress.frozen.erase(param.index());
  });
}

ZEROCORE_DETAIL_CORE void Core::begin_pass() {
  engine_->run(allowed::train, "begin_pass()", [&] {
    engine_->mover.sample_in_pass();
    engine_->count_open_handles(1);
  });
}

ZEROCORE_DETAIL_CORE void Core::finish_pass() {
  engine_->run(allowed::train, "finish()", [&] {
    engine_->sums.finish_reductions();
    engine_->count_open_handles(-1);
  });
}

ZEROCORE_DETAIL_CORE void Core::drop_pass() noexcept {
  engine_->step.abandoned = true;
  engine_->count_open_handles(-1);
}

ZEROCORE_DETAIL_CORE std::shared_ptr<OpenGradients> Core::open(UnitId unit) {
  require_own_unit(engine_->context, unit);
  std::shared_ptr<OpenGradients> opened;
  engine_->run(allowed::train, "open()", [&] {
    engine_->mover.sample_in_pass();
    opened = std::make_shared<OpenGradients>(engine_->gradients.open(unit));
    engine_->count_open_handles(1);
  });
  return opened;
}

ZEROCORE_DETAIL_CORE std::byte* Core::view(OpenGradients& opened, ParamId param, DataType type) {
  require_gradient(engine_->context, opened.unit, param, type);
  std::byte* data = nullptr;
  engine_->run(allowed::train, "view()", [&] { data = engine_->gradients.view(opened, param); });
  return data;
}

ZEROCORE_DETAIL_CORE void Core::add(OpenGradients& opened, std::span<const ParamGradient> gradients) {
  const ThreadGate::Call inside(gate());
  std::vector<GivenGradient> given = std::move(engine_->given);
  for (const ParamGradient& gradient : gradients) given.push_back(gradient.given_);
  const Context& context = engine_->context;
  for (const auto& [param, data, size, type, keeper] : given) {
    require_gradient(context, opened.unit, param, type);
    if (size == context.layout.size(param)) continue;
    fail<UsageError>("parameter ", Quoted{manifest().name(param)}, " has ", context.layout.size(param),
                     " elements, but add() was given ", size,
                     ": pass its whole gradient, or this rank's tensor-parallel part");
  }
  engine_->run(allowed::train, "add()", [&] {
    for (const GivenGradient& gradient : given) {
      if (gradient.size == 0 || context.streams.can_read(gradient.data)) continue;
      fail<UsageError>("add() was given a gradient for ", Quoted{manifest().name(gradient.param)},
                       " that is not in the memory of the optimizer's GPU: copy it there, or write it into view()");
    }
    engine_->gradients.add(opened, given);
  });
  given.clear();
  engine_->given = std::move(given);
}

ZEROCORE_DETAIL_CORE void Core::mark_unused(OpenGradients& opened, ParamId param) {
  require_in_unit(manifest(), param, opened.unit);
  engine_->run(allowed::train, "mark_unused()", [&] { engine_->gradients.mark_unused(opened, param); });
}

ZEROCORE_DETAIL_CORE void Core::commit(OpenGradients& opened) {
  engine_->run(allowed::train, "commit()", [&] {
    engine_->agreement.commit(opened);
    opened.chunks.clear();
    engine_->count_open_handles(-1);
  });
}

ZEROCORE_DETAIL_RARE_CORE void Core::drop(OpenGradients& opened) noexcept {
  engine_->without_throwing([&] { engine_->gradients.drop(opened); });
  opened.chunks.clear();
  engine_->count_open_handles(-1);
}

ZEROCORE_DETAIL_RARE_CORE std::optional<StepResult> Core::queue_step(const StepOptions& options) {
  Engine& e = *engine_;
  std::optional<StepResult> result;
  bool agreed = false;
  if (e.queue) e.run(allowed::queue, "step()", [&] { agreed = e.queue->agree(options); });
  if (agreed) changing_weights([&] { e.run(allowed::queue, "step()", [&] { result = e.queue->enqueue(options); }); });
  return result;
}

ZEROCORE_DETAIL_RARE_CORE std::shared_ptr<StepGraph> Core::capture_step(FunctionRef<void(const float*)> work) {
  Engine& e = *engine_;
  const ThreadGate::Call inside(gate());
  e.run(allowed::change, "capture_step()", [&] {
    e.meet_between_steps("capture_step()");
    peers().together("capture its step", [&] {
      if (e.context.adapter.has_edits)
        throw UsageError("capture_step() cannot capture a LibTorch module, whose allocator would reuse its memory");
      if (e.queue) return;
      throw UsageError(
          "capture_step() needs a CudaDevice that holds all the state, as under CudaPlacement, and element-wise rules. "
          "It cannot have defer_update, average_decay, stochastic_sums, quantised transfers or a ModelParallelNorm");
    });
  });
  return e.queue->capture(work);
}

ZEROCORE_DETAIL_RARE_CORE StepResult Core::replay(const std::shared_ptr<StepGraph>& graph, double gradient_factor) {
  Engine& e = *engine_;
  std::optional<StepResult> result;
  changing_weights(
      [&] { e.run(allowed::queue, "replay()", [&] { result = e.queue->replay(graph, gradient_factor); }); });
  return *result;
}

ZEROCORE_DETAIL_RARE_CORE StepResult Core::prepare_step(const char* call, const StepOptions& options, bool discarding,
                                                        bool in_halves) {
  const ThreadGate::Call inside(gate());
  engine_->run(allowed::change, call, [&] {
    if (engine_->queue) engine_->queue->before_ordinary_step();
    engine_->stepper.prepare(options, discarding, in_halves);
  });
  return StepResult(std::make_shared<StepReport>(engine_->stepper.record()));
}

ZEROCORE_DETAIL_CORE bool Core::is_prepared() const {
  return engine_->stepper.is_prepared() && engine_->context.life.state() != State::step_dropped;
}
ZEROCORE_DETAIL_CORE double Core::partial_norm() const { return engine_->stepper.partial_norm(); }
ZEROCORE_DETAIL_CORE void Core::set_grad_norm(double norm) { engine_->stepper.set_grad_norm(norm); }
ZEROCORE_DETAIL_CORE void Core::scale_prepared_gradient(double factor) { engine_->stepper.scale(factor); }

ZEROCORE_DETAIL_RARE_CORE StepResult Core::conclude_step(const char* call, bool vetoing) {
  engine_->weights.require_no_handle(call);
  std::optional<StepResult> result;
  const auto conclude = [&] {
    engine_->run(allowed::work, call, [&] { result = engine_->stepper.conclude(vetoing); });
  };
  engine_->stepper.needs_verdict() ? changing_weights(conclude) : conclude();
  if (engine_->queue) engine_->queue->after_ordinary_step(*result);
  return *result;
}

ZEROCORE_DETAIL_RARE_CORE void Core::drop_prepared_step(bool by_exception) noexcept {
  Engine& e = *engine_;
  if (!e.stepper.is_prepared()) return;
  e.dropped = {by_exception};
  if (e.stepper.needs_verdict()) return e.context.life.enter(State::step_dropped);
  e.without_throwing([&] {  // It has overflowed or was discarded, so no other rank waits for this one's verdict.
    try {
      e.dropped.result = e.stepper.conclude(true);
    } catch (const TrainingStalled&) {
      e.dropped.stall = std::current_exception();
      e.context.life.enter(State::step_dropped);
    }
  });
}

ZEROCORE_DETAIL_RARE_CORE std::optional<StepResult> Core::end_interrupted_step() {
  const ThreadGate::Call inside(gate());
  if (!engine_->dropped.by_exception) return std::nullopt;
  engine_->run(allowed::work, "discard_gradients()", [] {});
  return std::exchange(engine_->dropped.result, std::nullopt);
}

ZEROCORE_DETAIL_RARE_CORE void Core::barrier(std::optional<Seconds> timeout) {
  const ThreadGate::Call inside(gate());
  const Peers::ScopedTimeout limit(peers(), timeout);
  engine_->run(allowed::wait, "barrier()", [&] { engine_->agreement.rendezvous("barrier()"); });
}

}  // namespace zerocore::detail
