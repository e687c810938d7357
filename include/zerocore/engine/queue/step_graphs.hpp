#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <zerocore/engine/queue/queued_steps.hpp>

namespace zerocore::detail {

/// A captured step, and what must still hold when it is replayed.
struct StepGraph {
  std::uint64_t number;  ///< Among its optimizer's, from 1.
  std::uint64_t sleeps;
  BitSet frozen;
  std::shared_ptr<StepProgram> program{};
  std::unique_ptr<Graph> work{};
};

/// Captures the passes and the queued step of a program, and replays them. Ranks agree on their transfers during the
/// capture, so a replay takes no round.
class StepGraphs final : public QueuedSteps {
 public:
  using QueuedSteps::QueuedSteps;

  bool agree(const StepOptions& options) override {
    if (!capture_) return QueuedSteps::agree(options);
    if (std::exchange(has_met_, true)) throw UsageError("capture_step() takes one step(), but was given a second");
    const bool ready = is_plain(options) && options.gradient_factor == 1;
    if (ready && meet(options)) return true;
    if (!ready) e_.agreement.rendezvous(Agreement::step_call, Stepper::waits);
    has_refused_ = true;
    throw UsageError(
        "this step cannot be captured. All ranks must finish their passes, hold the same valid settings, give some "
        "gradient, or all under MissingGradient::error, and call step() without options");
  }

  StepResult enqueue(const StepOptions& options) override {
    if (!capture_) return QueuedSteps::enqueue(options);
    with_no_way_back([&] {
      capture_->program = make_program();
      decider_.enqueue();
      launch(*capture_->program);
    });
    return StepResult(std::make_shared<CapturedReport>(StepRecord{}));
  }

  void settle(std::string_view call) override {
    if (!capture_) return QueuedSteps::settle(call);
    fail<UsageError>(call, " cannot be captured: inside capture_step(), only gather, take passes and step(), ",
                     "and have the GPU read the loss scale from the address that it gives");
  }

  void note_meeting() override { has_met_between_steps_ = true; }

  ZEROCORE_DETAIL_RARE std::shared_ptr<StepGraph> capture(FunctionRef<void(const float*)> work) override {
    e_.run(allowed::change, "capture_step()", [&] { begin_capture(); });
    std::exception_ptr failure;
    try {
      work(&decider_.loss_scale());
    } catch (...) {
      failure = std::current_exception();
    }
    const std::shared_ptr<StepGraph> graph = capture_;
    try {
      e_.run(allowed::wait, "capture_step()", [&] { end_capture(failure); });
    } catch (...) {
      if (std::exchange(capture_, nullptr)) e_.without_throwing([&] { control_.end_capture(); });
      if (!failure || has_refused_) throw;
    }
    if (failure) std::rethrow_exception(failure);
    if (has_refused_) throw UsageError("the step() inside capture_step() has failed");
    return graph;
  }

  StepResult replay(const std::shared_ptr<StepGraph>& graph, double gradient_factor) override {
    if (capture_) settle("replay()");
    require_replayable(*graph);
    const std::uint64_t decided = make_room();
    bool is_troubled = false;
    {
      const auto held = decider_.lock();
      check_settings_now(gradient_factor);
      is_troubled = decider_.trouble && decider_.trouble->since <= decided;
    }
    if (is_troubled || has_met_between_steps_) throw_trouble();

    const Reporter::Scope scope = e_.context.reporter.begin(Activity::step);
    std::shared_ptr<QueuedReport> report;
    with_no_way_back([&] {
      e_.agreement.begin_replay();
      e_.weights.forget();
      e_.context.transfers.finish_all();
      report = add_ticket(graph->program, gradient_factor, graph->number, graph);
      e_.context.streams.join();
      graph->work->launch();
      report->follow(control_.mark());
      e_.context.streams.fork();
      // An empty transfer after the graph puts all of the graph's under the communicator's deadline.
      if (e_.context.peers.size() > 1)
        e_.context.peers.wait(e_.context.policies.transport->start({Memory::device}, {}).get(), {"replay the step"});
    });
    return StepResult(report);
  }

 private:
  void require_fit(const char* call) const {
    for (const UnitId unit : e_.kept) {
      if (!e_.weights.is_sharded(unit)) continue;
      fail<UsageError>(call, " was called while the sharded unit ", Quoted{e_.context.manifest.name(unit)},
                       " is kept gathered: call stop_keeping() first");
    }
    if (has_late_rows()) fail<UsageError>(call, " cannot update parameters that a checkpoint's load has grown");
    if (e_.step.committed || e_.step.abandoned)
      fail<UsageError>(call, " was called with gradients pending: call step() or discard_gradients() first");
  }

  void require_replayable(const StepGraph& graph) const {
    require_fit("replay()");
    if (graph.sleeps != e_.sleep.count())
      throw UsageError("this step was captured before sleep(), which has moved its memory: capture it again");
    if (!std::ranges::equal(graph.frozen.words(), e_.progress.frozen.words()))
      throw UsageError("this step was captured with other parameters frozen: capture it again");
  }

  ZEROCORE_DETAIL_RARE void begin_capture() {
    e_.context.peers.together("capture its step", [&] {
      require_fit("capture_step()");
      control_.require_capturable();
    });
    throw_trouble();
    e_.weights.forget();
    e_.context.pool.keep_slabs();
    e_.context.streams.drain();
    control_.begin_capture();
    capture_ = std::make_shared<StepGraph>(StepGraph{++captures_, e_.sleep.count(), e_.progress.frozen});
    has_met_ = has_refused_ = false;
    e_.context.streams.fork();
  }

  /// A rank that has failed serves the others while it is still capturing, as they are.
  ZEROCORE_DETAIL_RARE void end_capture(const std::exception_ptr& failure) {
    const bool ends_with_step = capture_->program && !e_.step.committed && e_.open_handles == 0;
    if (!has_met_) e_.agreement.rendezvous(Agreement::step_call, Stepper::waits);
    e_.agreement.rendezvous("the end of capture_step()");
    e_.stepper.start_afresh(e_.step.loss_scale);
    e_.context.streams.join();
    const std::shared_ptr<StepGraph> graph = std::exchange(capture_, nullptr);
    graph->work = control_.end_capture();
    e_.context.peers.together("capture its step", [&] {
      if (has_refused_) return;  // Another rank may know why.
      if (failure) throw UsageError(message_of(failure));
      if (!ends_with_step) throw UsageError("the work that is given to capture_step() must end with step()");
      e_.weights.require_no_handle("capture_step()");
    });
  }

  static std::string message_of(const std::exception_ptr& failure) {
    try {
      std::rethrow_exception(failure);
    } catch (...) {
      return current_error();
    }
  }

  /// On all ranks.
  ZEROCORE_DETAIL_RARE void throw_trouble() {
    settle("replay()");
    has_met_between_steps_ = false;
    const Trouble trouble = std::exchange(decider_.trouble, std::nullopt).value_or(Trouble{});
    if (e_.agreement.rendezvous("a check of the queued steps", e_.executor.has_left_bad_masters() ? 1 : 0) != 0)
      e_.stepper.require_finite_again();
    const std::string refusal = e_.context.peers.first_text(trouble.refusal, {"say why it refuses the step"});
    if (!refusal.empty()) throw UsageError(refusal);
    if (trouble.stall && e_.progress.futile_skips >= e_.context.settings.skip_limit) {
      throw explain_stall(trouble.stall->step, e_.progress.futile_skips, trouble.stall->has_nan,
                          e_.context.formats.precision, find_bad_weight(e_.context, e_.shards, e_.windows));
    }
  }

  std::shared_ptr<StepGraph> capture_;  ///< While one is being captured.
  bool has_met_ = false;                ///< Its step() has made its collective call,
  bool has_refused_ = false;            ///< and has thrown.
  std::uint64_t captures_ = 0;
  bool has_met_between_steps_ = false;  ///< Since the last check for trouble.
};

}  // namespace zerocore::detail
