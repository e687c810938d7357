#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>

#include <zerocore/engine/queue/decider.hpp>

namespace zerocore::detail {

/// Whether nothing but the decision needs the host between a step's gradients and its new weights, and nothing but the
/// update depends on the decision. Stochastic sums and quantised transfers do, through the step counts.
ZEROCORE_DETAIL_RARE inline bool can_queue_steps(const Engine& e) {
  const Settings& settings = e.context.settings;
  constexpr std::int64_t most_tally_bytes = 4 << 20;
  const auto is_element_wise = [&](const Shard& shard) {
    const auto& rule = e.context.formats.rule_of(shard.chunk);
    return !shard.chunk.trainable || (!rule.on_matrices && rule.norm_count == 0);
  };
  return e.shards.reserves().stays_on_gpu && std::ranges::all_of(e.shards, is_element_wise) && !settings.defer_update &&
         !settings.average_decay && !settings.stochastic_sums && settings.gradient_bits + settings.weight_bits == 0 &&
         !e.context.connection.norm_peers &&
         e.context.peers.size() * Decider::slot_bytes(e.context.manifest) <= most_tally_bytes;
}

/// The caller's side of queued steps. `step()` queues one if the program has shown no interest in the last: it has not
/// read that result, or made a call that needs the step counts. So a program that reads every result gets each error
/// from the very step that has caused it.
class QueuedSteps : public StepQueue {
 public:
  QueuedSteps(Engine& engine, StreamControl& control) : e_(engine), control_(control), decider_(engine, control) {}

  ~QueuedSteps() override {
    bool is_idle = unseen_.empty();
    e_.without_throwing([&] {
      if (!is_idle) e_.context.streams.drain();
      is_idle = true;
    });
    for (const Unseen& step : unseen_) {
      step.report->let_go(is_idle);
      Owners graph{step.graph};
      if (!is_idle) keep_for_ever(graph);
    }
  }

  bool agree(const StepOptions& options) override {
    const bool is_unread = last_ && !last_->was_read && !was_awaited_;
    return is_unread && e_.context.policies.scaler->is_constant() && is_plain(options) && is_going_well() &&
           meet(options);
  }

  StepResult enqueue(const StepOptions& options) override {
    const Reporter::Scope scope = e_.context.reporter.begin(Activity::step);
    std::shared_ptr<QueuedReport> report;
    with_no_way_back([&] {
      make_room();
      control_.reuse_tables();
      const std::shared_ptr<StepProgram> program = make_program();
      report = add_ticket(program, options.gradient_factor, 0, {});
      decider_.enqueue();
      report->follow(control_.mark());
      launch(*program);
    });
    return StepResult(report);
  }

  void settle(std::string_view) override {
    was_awaited_ = true;
    const std::scoped_lock lock(settling_);  // Several threads may ask for the loss scale at once.
    if (unseen_.empty()) return;
    wait_until(queued_);
    e_.step.loss_scale = decider_.loss_scale();
  }

  void before_ordinary_step() override {
    last_ = nullptr;
    const std::optional<Trouble> trouble = std::exchange(decider_.trouble, std::nullopt);
    if (trouble && e_.step.refusal.empty()) e_.step.refusal = trouble->refusal;
  }

  void after_ordinary_step(const StepResult& result) override {
    last_ = report_of(result);
    was_awaited_ = false;
  }

 protected:
  /// The host is at most this many steps ahead of the GPU, which bounds how late an error comes.
  static constexpr std::uint64_t most_ahead = 8;

  /// Whether this rank has no need to look at this step before it is taken.
  [[nodiscard]] bool is_plain(const StepOptions& options) const {
    if (options.diagnostics || options.parameter_norms || e_.step.abandoned || !e_.step.refusal.empty()) return false;
    const auto held = decider_.lock();
    try {
      check_settings_now(options.gradient_factor);
    } catch (const UsageError&) {
      return false;
    }
    return !has_late_rows();
  }

  [[nodiscard]] bool has_late_rows() const {
    return !std::ranges::all_of(e_.progress.late, &std::vector<LateRows>::empty);
  }

  void check_settings_now(double gradient_factor) const {
    check_step_settings(e_.context.policies);
    positive("the gradient factor", gradient_factor);
  }

  /// The step's collective call. Whatever is unusual is left to an ordinary step, which meets the others again.
  ZEROCORE_DETAIL_RARE bool meet(const StepOptions& options) {
    std::uint64_t hash = 0;
    {
      const auto held = decider_.lock();
      hash = settings_hash(options.gradient_factor);
    }
    const Agreement::Flags flags = e_.agreement.rendezvous(Agreement::step_call, Stepper::queues, [&] {
      return Agreement::Payload{{static_cast<std::uint32_t>(hash), static_cast<std::uint32_t>(hash >> 32)},
                                &e_.step.present};
    });
    const Rounds::Requests all = e_.agreement.arrivals();
    if (flags != Stepper::queues || e_.agreement.owes_edits() ||
        std::ranges::adjacent_find(all, std::not_equal_to(), &Request::units) != all.end())
      return false;
    present_ = e_.step.present;
    e_.agreement.unite(present_);
    return !present_.list<ParamId>().empty() &&
           (e_.context.settings.missing_gradient == MissingGradient::skip || e_.stepper.find_missing(present_).empty());
  }

  /// After `meet`. It also queues what is left of the work on the sums.
  ZEROCORE_DETAIL_RARE std::shared_ptr<StepProgram> make_program() {
    std::shared_ptr<StepProgram> program;
    {
      const auto held = decider_.lock();
      e_.context.policies.arithmetic->fix_settings(e_.context.policies.update->group_count());
      program = std::make_shared<StepProgram>(e_, present_);
    }
    program->reserve();
    e_.sums.complete(program->held());
    return program;
  }

  /// `graph` is kept until the step has run, and all ranks must give the same `graph_number`.
  ZEROCORE_DETAIL_RARE std::shared_ptr<QueuedReport> add_ticket(const std::shared_ptr<StepProgram>& program,
                                                                double gradient_factor, std::uint64_t graph_number,
                                                                std::shared_ptr<StepGraph> graph) {
    const Composition& policies = e_.context.policies;
    const auto held = decider_.lock();
    policies.arithmetic->fix_settings(policies.update->group_count());
    StepRecord record{e_.context.shared_manifest};
    record.without_gradient = program->without_gradient();
    const auto report = std::make_shared<QueuedReport>(std::move(record), e_.context.settings.timeout);
    decider_.add({queued_ + 1, program, report, gradient_factor, settings_hash(gradient_factor) + graph_number,
                  gradient_limits(policies), program->copy_settings()});
    if (unseen_.empty()) decider_.loss_scale() = e_.step.loss_scale;
    unseen_.push_back({++queued_, report, std::move(graph)});
    e_.executor.note_update();
    last_ = report;
    was_awaited_ = false;
    return report;
  }

  /// After the decision has been queued.
  void launch(StepProgram& program) {
    program.launch();
    e_.context.transfers.finish_all();
    e_.stepper.start_afresh(e_.step.loss_scale);
  }

  /// Returns the number of the latest step that every rank knows to be decided by now, or 0.
  std::uint64_t make_room() {
    const std::uint64_t decided = std::max(queued_ + 1, most_ahead) - most_ahead;
    wait_until(decided);
    return decided;
  }

  Engine& e_;
  StreamControl& control_;
  Decider decider_;

 private:
  /// A queued step that the host has not waited for.
  struct Unseen {
    std::uint64_t number;
    std::shared_ptr<QueuedReport> report;
    std::shared_ptr<StepGraph> graph;
  };

  /// A step that might reach skip_limit is an ordinary one, which throws.
  [[nodiscard]] bool is_going_well() const {
    const auto held = decider_.lock();
    return !decider_.trouble && e_.progress.futile_skips + decider_.undecided() + 1 < e_.context.settings.skip_limit;
  }

  /// Without the scaler's state, which other ranks may have got further with. The decision compares the scale.
  [[nodiscard]] std::uint64_t settings_hash(double gradient_factor) const {
    return hash_of([&](Fingerprint& fingerprint) {
      fingerprint.add({gradient_factor});
      add_callers_settings(fingerprint, e_.context.policies, e_.context.manifest, e_.progress.frozen);
    });
  }

  void wait_until(std::uint64_t number) {
    for (; !unseen_.empty() && unseen_.front().number <= number; unseen_.pop_front()) unseen_.front().report->wait();
  }

  BitSet present_{0};  ///< From `meet`.
  std::uint64_t queued_ = 0;
  std::deque<Unseen> unseen_;
  std::shared_ptr<const StepReport> last_;
  std::atomic<bool> was_awaited_ = false;
  std::mutex settling_;
};

}  // namespace zerocore::detail
