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
      : context_(std::move(connection), settings, std::move(manifest), coordinates, threads) {}

  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Other ranks may still be reading from this one. All that was agreed has been started, so this only waits.
  ZEROCORE_DETAIL_RARE ~Engine() override {
    agreement_.rounds().leave_family();
    without_throwing([&] { context_.transfers.finish_all(); });
    context_.transfers.abandon();
  }

  void drop_prepared_step(bool by_exception) noexcept override {
    if (!stepper_.is_prepared()) return;
    interrupted_ = by_exception;
    veto_owed_ = stepper_.needs_verdict();
    if (veto_owed_) return;
    without_throwing([&] {
      try {
        dropped_ = stepper_.conclude(true);
      } catch (const TrainingStalled&) {
        stall_owed_ = std::current_exception();
      }
    });
  }

  ZEROCORE_DETAIL_RARE std::optional<StepResult> end_interrupted_step() override {
    const ThreadGate::Call inside(context_.gate);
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
    const ThreadGate::Call inside(context_.gate);
    if (context_.failure.empty() && !partly_loaded_by_.empty()) {
      throw CheckpointError(partly_loaded_by_ +
                            " failed with the optimizer's state partly replaced: load a checkpoint to go on");
    }
    return run_even_if_partly_loaded(call, needed);
  }

  template <class Call>
  auto run_even_if_partly_loaded(const Call& call, SleepState needed = SleepState::awake) -> decltype(call()) {
    const ThreadGate::Call inside(context_.gate);
    if (!context_.failure.empty())
      throw CommError("this optimizer has failed, and must be destroyed: " + context_.failure);
    if (context_.sleep_state < needed) throw UsageError("this optimizer is asleep: call wake() first, on all ranks");
    interrupted_ = false;
    try {
      context_.streams.follow_caller();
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
    const ThreadGate::Call inside(context_.gate, {});
    try {
      call();
    } catch (...) {
      note_failure();
    }
  }

  ZEROCORE_DETAIL_RARE void require_not_prepared(std::string_view call) const {
    if (stepper_.is_prepared())
      throw UsageError(text(call, " was called during a prepared step: apply() or skip() it first"));
  }

  ZEROCORE_DETAIL_RARE void require_no_pass(std::string_view call) const {
    if (open_passes_ > 0) throw UsageError(text(call, " was called while a pass is open: finish() it first"));
    if (open_gradients_ > 0) throw UsageError(text(call, " was called while gradients are open: commit() them first"));
  }

  ZEROCORE_DETAIL_RARE void require_no_weights(std::string_view call) const {
    const std::optional<UnitId> unit = weights_.held();
    if (!unit) return;
    throw UsageError(text(call, " was called while the weights of unit ", in_quotes(context_.manifest.name(*unit)),
                          " are gathered: release that handle first"));
  }

  ZEROCORE_DETAIL_RARE void require_own_weights(std::string_view call) const {
    if (average_.in_use())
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
    if (agreement_.rendezvous(what, step_.committed ? 1 : 0) == 0) return agreement_.settle_edits();
    throw UsageError(text(what, " was called with gradients pending: call step() or discard_gradients() first"));
  }

  Context context_;
  Shards shards_{context_};
  Homes homes_{context_, shards_};
  Windows windows_{context_, shards_, homes_};
  Progress progress_{context_.manifest.parameter_count()};
  StepState step_{context_.policies.scaler->scale(), shards_.size(), context_.manifest.parameter_count()};
  DeferredUpdates deferred_{context_.layout, context_.manifest.unit_count()};
  UseOrder order_{context_.manifest.unit_count()};
  Mover mover_{context_, shards_, deferred_, order_, step_};
  WeightFlow weights_{context_, shards_, homes_, deferred_, order_, mover_};
  Sums sums_{context_, shards_, homes_, step_, progress_};
  GradientFlow gradients_{context_, shards_, deferred_, weights_, sums_, step_, progress_};
  Agreement agreement_{context_, homes_, deferred_, weights_, gradients_};
  Masters masters_{context_, shards_, homes_, windows_, weights_, progress_};
  Average average_{context_, shards_, windows_, weights_};
  Sleep sleeper_{context_, weights_};
  Executor executor_{context_, shards_, homes_, deferred_, weights_, sums_, progress_};
  Stepper stepper_{
      {context_, shards_, homes_, windows_, step_, progress_, order_, mover_, weights_, sums_, agreement_, executor_}};
  ModelHooks model_;
  std::vector<UnitId> kept_;  ///< The units that are to be gathered whenever weights are not changing.
  std::int64_t open_passes_ = 0;
  std::int64_t open_gradients_ = 0;
  std::string partly_loaded_by_;  ///< The call, if any, that has replaced only part of the state.

  ZEROCORE_DETAIL_RARE void settle_dropped_step() {
    if (stall_owed_) std::rethrow_exception(std::exchange(stall_owed_, nullptr));
    dropped_ = stepper_.conclude(true);
    veto_owed_ = false;
  }

  ZEROCORE_DETAIL_RARE void note_failure() noexcept {
    if (!context_.failure.empty()) return;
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
      context_.failure = current_error();
    }
    context_.transfers.abandon();
  }

  bool veto_owed_ = false;
  bool interrupted_ = false;
  std::optional<StepResult> dropped_;
  std::exception_ptr stall_owed_;
};

}  // namespace zerocore::detail
