#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include <zerocore/engine/flow/average.hpp>
#include <zerocore/engine/flow/masters.hpp>
#include <zerocore/engine/flow/sleep.hpp>
#include <zerocore/engine/step/step_queue.hpp>
#include <zerocore/engine/step/stepper.hpp>
#include <zerocore/model/model_hooks.hpp>

namespace zerocore::detail {

/// A prepared step that was destroyed, and so skipped.
struct DroppedStep {
  bool by_exception = false;  ///< And no call has come since.
  std::optional<StepResult> result{};
  std::exception_ptr stall{};  ///< If that skip was one too many.
};

/// The components of one optimizer. Only Core sees it.
struct Engine {
  Context context;
  Shards shards{context};
  Homes homes{context, shards};
  Windows windows{context, shards, homes};
  Progress progress{context.manifest.parameter_count(), context.settings.seed};
  StepState step{context.policies.scaler->scale(), shards.size(), context.manifest.parameter_count()};
  DeferredUpdates deferred{context.layout, context.manifest.unit_count()};
  UseOrder order{context.manifest.unit_count()};
  Mover mover{context, shards, deferred, order, step};
  WeightFlow weights{context, shards, homes, deferred, order, mover};
  Sums sums{context, shards, homes, step, progress};
  GradientFlow gradients{context, shards, deferred, weights, sums, step, progress};
  Agreement agreement{context, shards.reserves(), homes, deferred, weights, gradients};
  Masters masters{context, shards, homes, windows, weights, progress};
  Average average{context, shards, windows, weights};
  Sleep sleep{context, weights, mover};
  Executor executor{context, shards, homes, windows, deferred, weights, sums, progress};
  Stepper stepper{{context, shards, homes, windows, step, progress, order, mover, weights, sums, agreement, executor}};
  ModelHooks hooks;
  std::vector<GivenGradient> given;  ///< Empty, and kept for its capacity.
  std::vector<UnitId> kept;          ///< The units that are to be gathered whenever weights are not changing.
  std::int64_t open_handles = 0;     ///< Passes and Gradients.
  DroppedStep dropped;
  std::shared_ptr<StepQueue> queue;  ///< Null where steps cannot be queued.

  ZEROCORE_DETAIL_RARE Engine(Connection& connection, const Settings& settings, Manifest manifest,
                              const RankCoordinates& coordinates, int threads)
      : context(connection, settings, std::move(manifest), coordinates, threads) {}

  /// Other ranks may still be reading from this one. All that was agreed has been started, so this only waits.
  ZEROCORE_DETAIL_RARE ~Engine() {
    agreement.rounds().leave_family();
    if (StreamControl* control = context.streams.control()) control->close(context.settings.timeout);
    without_throwing([&] { context.transfers.finish_all(); });
    context.transfers.abandon();
    queue.reset();
  }

  /// Every call from outside goes through here. Usage, memory, stall and checkpoint errors are recoverable. After any
  /// other, no one knows what was sent, so the optimizer is broken.
  __attribute__((noinline)) void run(const CallKind& kind, std::string_view call, FunctionRef<void()> work) {
    const ThreadGate::Call inside(context.gate);
    try {
      dropped.by_exception = false;
      if (context.life.state() != State::broken) context.streams.follow_caller();
      if (context.life.state() == State::step_dropped) end_dropped_step();
      context.life.require(kind, call);
      if (kind.has(CallKind::moves_weights)) weights.require_no_handle(call);
      if (!kind.has(CallKind::runs_ahead)) settle(call);
      work();
    } catch (...) {
      note_failure();
      throw;
    }
  }

  /// For destructors, which neither throw nor communicate.
  __attribute__((noinline)) void without_throwing(FunctionRef<void()> work) noexcept {
    const ThreadGate::Call inside(context.gate, {});
    try {
      work();
    } catch (...) {
      note_failure();
    }
  }

  /// Brings the Progress and the scaler up to date.
  void settle(std::string_view call) const {
    if (queue) queue->settle(call);
  }

  /// A collective call at which no rank may have gradients pending.
  ZEROCORE_DETAIL_RARE void meet_between_steps(std::string_view call) {
    if (agreement.rendezvous(call, step.committed ? 1 : 0) != 0)
      fail<UsageError>(call, " was called with gradients pending: call step() or discard_gradients() first");
    agreement.forget_script();  // so that a run which has saved goes on as one that has loaded
    if (queue) queue->note_meeting();
    agreement.settle_edits();
  }

  void count_open_handles(int change) {
    open_handles += change;
    context.life.enter(open_handles > 0 ? State::in_pass : State::at_rest);
  }

 private:
  /// Tells the other ranks of the skip, unless they know.
  ZEROCORE_DETAIL_RARE void end_dropped_step() {
    if (stepper.is_prepared()) return void(dropped.result = stepper.conclude(true));
    context.life.enter(State::at_rest);
    std::rethrow_exception(std::exchange(dropped.stall, nullptr));
  }

  ZEROCORE_DETAIL_RARE void note_failure() noexcept {
    try {
      throw;
    } catch (const UsageError&) {
    } catch (const OutOfMemory&) {
    } catch (const TrainingStalled&) {
    } catch (const CheckpointError&) {
    } catch (...) {
      context.life.enter(State::broken, current_error());
      context.transfers.abandon();
    }
  }
};

}  // namespace zerocore::detail
