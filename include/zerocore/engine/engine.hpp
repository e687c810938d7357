#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <zerocore/engine/flow/average.hpp>
#include <zerocore/engine/flow/masters.hpp>
#include <zerocore/engine/flow/sleep.hpp>
#include <zerocore/engine/interfaces/calls.hpp>
#include <zerocore/engine/step/stepper.hpp>
#include <zerocore/model/model_hooks.hpp>

namespace zerocore::detail {

/// Holds the parts of one optimizer, and knows when it may be called. The optimizer and its handles share it.
class Engine : public Calls, public std::enable_shared_from_this<Engine> {
 public:
  ZEROCORE_DETAIL_RARE Engine(std::shared_ptr<Connection> connection, const Settings& settings, Manifest manifest,
                              const RankCoordinates& coordinates, int threads)
      : context(std::move(connection), settings, std::move(manifest), coordinates, threads) {}

  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Other ranks may still be reading from this one. All that was agreed has been started, so this only waits.
  ZEROCORE_DETAIL_RARE ~Engine() override {
    agreement.rounds().leave_family();
    without_throwing([&] { context.transfers.finish_all(); });
    context.transfers.abandon();
  }

  void drop_prepared_step(bool by_exception) noexcept override {
    if (!stepper.is_prepared()) return;
    interrupted_ = by_exception;
    veto_owed_ = stepper.needs_verdict();
    if (veto_owed_) return;
    without_throwing([&] {
      try {
        dropped_ = stepper.conclude(true);
      } catch (const TrainingStalled&) {
        stall_owed_ = std::current_exception();
      }
    });
  }

  ZEROCORE_DETAIL_RARE std::optional<StepResult> end_interrupted_step() override {
    const ThreadGate::Call inside(context.gate);
    if (!interrupted_) return std::nullopt;
    return run([&] { return std::exchange(dropped_, std::nullopt); });
  }

 private:
  // The only ways in. Each implements or serves one of the interfaces in engine/interfaces/.
  friend class EngineAdapter;
  friend class EngineCalls;
  friend class EngineState;
  friend class KeptWeights;

  /// Every call from outside goes through here. Usage, memory, stall and checkpoint errors are recoverable. After any
  /// other, no one knows what was sent, so all later calls fail too.
  template <class Call>
  auto run(const Call& call, SleepState needed = SleepState::awake) -> decltype(call()) {
    const ThreadGate::Call inside(context.gate);
    if (context.failure.empty() && !partly_loaded_by.empty()) {
      throw CheckpointError(partly_loaded_by +
                            " failed with the optimizer's state partly replaced: load a checkpoint to go on");
    }
    return run_even_if_partly_loaded(call, needed);
  }

  template <class Call>
  auto run_even_if_partly_loaded(const Call& call, SleepState needed = SleepState::awake) -> decltype(call()) {
    const ThreadGate::Call inside(context.gate);
    if (!context.failure.empty())
      throw CommError("this optimizer has failed, and must be destroyed: " + context.failure);
    if (context.sleep_state < needed) throw UsageError("this optimizer is asleep: call wake() first, on all ranks");
    interrupted_ = false;
    try {
      context.streams.follow_caller();
      if (veto_owed_ || stall_owed_) settle_dropped_step();
      return call();
    } catch (...) {
      note_failure();
      throw;
    }
  }

  /// For destructors, which neither throw nor communicate.
  template <class Call>
  void without_throwing(const Call& call) noexcept {
    const ThreadGate::Call inside(context.gate, {});
    try {
      call();
    } catch (...) {
      note_failure();
    }
  }

  ZEROCORE_DETAIL_RARE void require_not_prepared(std::string_view call) const {
    if (stepper.is_prepared())
      throw UsageError(text(call, " was called during a prepared step: apply() or skip() it first"));
  }

  ZEROCORE_DETAIL_RARE void require_no_pass(std::string_view call) const {
    if (open_passes > 0) throw UsageError(text(call, " was called while a pass is open: finish() it first"));
    if (open_gradients > 0) throw UsageError(text(call, " was called while gradients are open: commit() them first"));
  }

  ZEROCORE_DETAIL_RARE void require_no_weights(std::string_view call) const {
    const std::optional<UnitId> unit = weights.held();
    if (!unit) return;
    throw UsageError(text(call, " was called while the weights of unit ", in_quotes(context.manifest.name(*unit)),
                          " are gathered: release that handle first"));
  }

  ZEROCORE_DETAIL_RARE void require_own_weights(std::string_view call) const {
    if (average.in_use())
      throw UsageError(text(call, " was called while the moving average is in use: call use_average(false) first"));
  }

  /// For a call that changes weights.
  void require_at_rest(std::string_view call) const {
    require_own_weights(call);
    require_not_prepared(call);
    require_no_pass(call);
    require_no_weights(call);
  }

  /// A collective call at which no rank may have gradients pending.
  void rendezvous_between_steps(std::string_view what) {
    if (agreement.rendezvous(what, step.committed ? 1 : 0) == 0) return agreement.settle_edits();
    throw UsageError(text(what, " was called with gradients pending: call step() or discard_gradients() first"));
  }

  Context context;
  Shards shards{context};
  Homes homes{context, shards};
  Windows windows{context, shards, homes};
  Progress progress{context.manifest.parameter_count()};
  StepState step{context.policies.scaler->scale(), shards.size(), context.manifest.parameter_count()};
  DeferredUpdates deferred{context.layout, context.manifest.unit_count()};
  UseOrder order{context.manifest.unit_count()};
  Mover mover{context, shards, deferred, order, step};
  WeightFlow weights{context, shards, homes, deferred, order, mover};
  Sums sums{context, shards, homes, step, progress};
  GradientFlow gradients{context, shards, deferred, weights, sums, step, progress};
  Agreement agreement{context, homes, deferred, weights, gradients};
  Masters masters{context, shards, homes, windows, weights, progress};
  Average average{context, shards, windows, weights};
  Sleep sleeper{context, weights};
  Executor executor{context, shards, homes, deferred, weights, sums, progress};
  Stepper stepper{{context, shards, homes, windows, step, progress, order, mover, weights, sums, agreement, executor}};
  ModelHooks model;
  std::vector<UnitId> kept;  ///< The units that are to be gathered whenever weights are not changing.
  std::int64_t open_passes = 0;
  std::int64_t open_gradients = 0;
  std::string partly_loaded_by;  ///< The call, if any, that has replaced only part of the state.

  ZEROCORE_DETAIL_RARE void settle_dropped_step() {
    if (stall_owed_) std::rethrow_exception(std::exchange(stall_owed_, nullptr));
    dropped_ = stepper.conclude(true);
    veto_owed_ = false;
  }

  ZEROCORE_DETAIL_RARE void note_failure() noexcept {
    if (!context.failure.empty()) return;
    try {
      throw;
    } catch (const UsageError&) {
      return;
    } catch (const OutOfMemory&) {
      return;
    } catch (const TrainingStalled&) {
      return;
    } catch (const CheckpointError&) {
      return;
    } catch (...) {
      context.failure = current_error();
    }
    context.transfers.abandon();
  }

  bool veto_owed_ = false;
  bool interrupted_ = false;
  std::optional<StepResult> dropped_;
  std::exception_ptr stall_owed_;
};

}  // namespace zerocore::detail
