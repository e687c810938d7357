#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include <zerocore/engine/flow/agreement.hpp>
#include <zerocore/engine/step/executor.hpp>
#include <zerocore/engine/step/gradient_summary.hpp>
#include <zerocore/engine/step/settings_check.hpp>
#include <zerocore/engine/step/stall.hpp>

namespace zerocore::detail {

/// The components that a step works on.
struct StepperInputs {
  Context& context;
  Shards& shards;
  Homes& homes;
  Windows& windows;
  StepState& step;
  Progress& progress;
  UseOrder& order;
  Mover& mover;
  WeightFlow& weights;
  Sums& sums;
  Agreement& agreement;
  Executor& executor;
};

/// The step, in its two halves. The first takes the gradient's norm and changes nothing that lasts. The second takes
/// the ranks' verdict, hands it to the executor, and replaces the step's state.
class Stepper : StepperInputs {
 public:
  /// What a rank says at the step's collective call: it would leave the step to the StepQueue, or it would not.
  static constexpr Agreement::Flags queues = 256, waits = 512;

  explicit Stepper(const StepperInputs& inputs)
      : StepperInputs(inputs), summary_(context, shards, windows, sums, step, progress) {}

  [[nodiscard]] bool is_prepared() const { return prepared_.has_value(); }
  [[nodiscard]] const StepRecord& record() const { return prepared_->record; }

  /// What the prepared step's sums are to be multiplied by, before clipping.
  [[nodiscard]] double unscale() const { return prepared_->unscale; }
  /// What the norm policy has made of the prepared gradient, before `finish`.
  [[nodiscard]] double partial_norm() const { return prepared_->tally.partial_norm; }
  /// Makes the prepared step clip by another norm than its own.
  void set_grad_norm(double norm) { prepared_->record.grad_norm = norm; }

  ZEROCORE_DETAIL_RARE void scale(double factor) {
    if (!needs_verdict()) return;
    const double total = prepared_->factor * positive("the gradient's factor", factor);
    if (prepared_->tally.excess * total * clip_for(context.settings, prepared_->record.grad_norm * total) > 1)
      fail<UsageError>("a factor of ", total, " would make the gradient too large for the moments");
    prepared_->factor = total;
  }

  /// Whether the step may yet be applied. An overflow or a discard stands whatever the ranks wish.
  [[nodiscard]] bool needs_verdict() const { return prepared_->record.outcome == StepOutcome::applied; }

  /// `in_halves` says that the caller may veto the step.
  ZEROCORE_DETAIL_RARE void prepare(const StepOptions& options, bool discarding, bool in_halves) {
    Prepared prepared{{context.shared_manifest, step.loss_scale}, context.reporter.begin(Activity::step)};
    prepared.unscale = options.gradient_factor / static_cast<double>(step.loss_scale);
    const Agreement::Flags own = waits | flags_for(options, discarding) | (in_halves ? may_veto : 0) |
                                 (executor.has_left_bad_masters() ? bad_masters : 0);
    const bool tallying =
        tally_on_arrival_ && (own & discard) == 0 && is_finite(prepared.unscale) && prepared.unscale > 0;
    Agreement::Flags flags = queues;
    while ((flags & queues) != 0) {  // Ranks that meant to queue the step come again.
      flags = agreement.rendezvous(Agreement::step_call, own, [&] {
        const Arrival arrival{settings_hash(options.gradient_factor),
                              tallying ? tally(filled_chunks(), prepared.unscale) : GradientTotals{}};
        return Agreement::Payload{bit_cast<Words>(arrival), &step.present};
      });
    }
    StepRecord& record = prepared.record;
    std::exception_ptr refusal;
    prepared.tally.discarded = true;
    try {
      agreement.settle_edits();
      if ((flags & bad_masters) != 0) require_finite_again();
      if ((flags & discard) == 0) complete_gradient(prepared, options, flags);
    } catch (const UsageError&) {
      refusal = std::current_exception();
    } catch (const TrainingStalled&) {
      refusal = std::current_exception();
    }
    prepared.tally.in_halves = (flags & may_veto) != 0;
    if (std::optional<Peers>& others = context.connection.norm_peers)
      prepared.tally = summary_.merge(others->all_gather_one(prepared.tally, GradientSummary::awaiting));

    if (prepared.tally.discarded) {
      prepared.chunks.clear();
      record = {context.shared_manifest, step.loss_scale};
      record.unfinished = (flags & unfinished) != 0;
    } else {
      judge(prepared);
    }
    if (refusal) {
      start_afresh();
      std::rethrow_exception(refusal);
    }
    record.diagnosed = (flags & diagnose) != 0;
    record.has_norms = (flags & (diagnose | norms)) != 0;
    if (record.has_norms) record.diagnoses = summary_.diagnose(prepared.chunks, prepared.unscale, record.diagnosed);
    if (record.diagnosed || !prepared.bad_weight.empty()) homes.require_sound();
    prepared_ = std::move(prepared);
    context.life.enter(State::prepared);
    // Without a verdict to wait for, other ranks go on to the next step, and this one may have to serve their commits.
    if (!needs_verdict()) start_afresh();
  }

  ZEROCORE_DETAIL_RARE StepResult conclude(bool vetoing) {
    const bool holds_sums = needs_verdict();
    if (holds_sums && prepared_->tally.in_halves) take_verdict(vetoing);
    Prepared prepared = std::move(*prepared_);
    leave_prepared();
    const StepOutcome outcome = prepared.record.outcome;
    bool finite = true;
    with_no_way_back([&] {
      const bool applied = outcome == StepOutcome::applied;
      if (applied || outcome == StepOutcome::overflowed)
        count_step(*context.policies.scaler, progress, prepared.tally, applied, step.present);
      if (applied) finite = update(prepared);
    });
    if (holds_sums) start_afresh();
    step.loss_scale = context.policies.scaler->scale();
    if (!finite) throw explain_bad_update(context, find_bad_masters(context, shards, windows), false);
    if (outcome == StepOutcome::overflowed && progress.futile_skips >= context.settings.skip_limit) {
      throw explain_stall(prepared.record, progress.futile_skips, prepared.tally.has_nan, context.formats.precision,
                          prepared.bad_weight);
    }
    return StepResult(std::make_shared<StepReport>(std::move(prepared.record)));
  }

  /// Drops the step's state. The scale in force becomes this one, or else the scaler's present one.
  ZEROCORE_DETAIL_RARE void start_afresh(std::optional<float> scale = {}) {
    step =
        StepState(scale ? *scale : context.policies.scaler->scale(), shards.size(), context.manifest.parameter_count());
    sums.forget();
    weights.forget();
    order.end_step();
    mover.rebalance();
  }

  /// On all ranks, after a deferred or queued update that made some master non-finite. The program may have loaded or
  /// written other masters since.
  ZEROCORE_DETAIL_RARE void require_finite_again() {
    const std::vector<ParamId> bad = find_bad_masters(context, shards, windows);
    homes.require_sound();
    if (!bad.empty()) throw explain_bad_update(context, bad, true);
  }

  /// The trainable, unfrozen parameters that are not among these.
  [[nodiscard]] std::vector<ParamId> find_missing(const BitSet& present) const {
    std::vector<ParamId> missing;
    for (std::size_t index = 0; index < context.manifest.parameter_count(); ++index) {
      const bool expected = context.manifest.spec(ParamId(index)).trainable && !progress.frozen.contains(index);
      if (expected && !present.contains(index)) missing.emplace_back(index);
    }
    return missing;
  }

  /// The chunks that hold any of these parameters.
  [[nodiscard]] std::vector<std::size_t> chunks_of(const BitSet& present) const {
    std::vector<std::size_t> chunks;
    const auto has_gradient = [&](ParamId param) { return present.contains(param.index()); };
    for (std::size_t chunk = 0; chunk < shards.size(); ++chunk) {
      if (std::ranges::any_of(shards[chunk].chunk.params, has_gradient)) chunks.push_back(chunk);
    }
    return chunks;
  }

 private:
  static constexpr Agreement::Flags discard = 1;
  static constexpr Agreement::Flags diagnose = 2;
  static constexpr Agreement::Flags unfinished = 4;
  static constexpr Agreement::Flags objected = 8;
  static constexpr Agreement::Flags objected_if_empty = 16;
  static constexpr Agreement::Flags bad_masters = 32;
  static constexpr Agreement::Flags may_veto = 64;
  static constexpr Agreement::Flags norms = 128;
  static constexpr Agreement::Flags veto = 1;

  /// What a rank brings to the step's collective calls.
  struct Arrival {
    std::uint64_t settings_hash = 0;
    GradientTotals tally{};
  };
  using Words = decltype(Agreement::Payload::words);

  struct Prepared {
    StepRecord record;
    Reporter::Scope scope;
    std::vector<std::size_t> chunks{};  ///< Those in which any parameter has a gradient.
    double unscale = 1;
    double factor = 1;  ///< From `scale`.
    GradientTotals tally{};
    std::string bad_weight{};
  };

  void leave_prepared() {
    prepared_.reset();
    context.life.enter(State::at_rest);
  }

  [[nodiscard]] Agreement::Flags flags_for(const StepOptions& options, bool discarding) const {
    return (discarding       ? discard
            : step.abandoned ? discard | unfinished
                             : 0) |
           (options.diagnostics ? diagnose : 0) | (options.parameter_norms ? norms : 0) |
           (step.refusal.empty() ? 0 : objected) | (step.refusal_if_empty.empty() ? 0 : objected_if_empty);
  }

  [[noreturn]] ZEROCORE_DETAIL_RARE void refuse(const std::string& own_refusal) {
    throw UsageError(context.peers.first_text(own_refusal, {"say why it refuses the step"}) +
                     ". This step's gradients were dropped");
  }

  void add_settings(Fingerprint& fingerprint, double gradient_factor) const {
    fingerprint.add({"the gradient factor is ", gradient_factor});
    add_step_settings(fingerprint, context.policies, context.manifest, progress.frozen);
  }

  [[nodiscard]] std::uint64_t settings_hash(double gradient_factor) const {
    return hash_of([&](Fingerprint& fingerprint) { add_settings(fingerprint, gradient_factor); });
  }

  static Arrival arrival_in(const Request& request) { return bit_cast<Arrival>(request.units); }

  /// After a collective call. Once the ranks are known to hold the same settings, they find the same faults in them.
  ZEROCORE_DETAIL_RARE void require_settings(double gradient_factor) {
    const auto differ = [](const Request& a, const Request& b) {
      return arrival_in(a).settings_hash != arrival_in(b).settings_hash;
    };
    if (std::ranges::adjacent_find(agreement.arrivals(), differ) != agreement.arrivals().end())
      context.peers.require_same([&](Fingerprint& fingerprint) { add_settings(fingerprint, gradient_factor); },
                                 "Make each change on all ranks. This step's gradients were dropped");
    check_step_settings(context.policies);
    positive("the gradient factor", gradient_factor);
  }

  /// Lets the rule refuse the very step counts that it will be given, while the step can still be dropped.
  void try_rule() const {
    std::pair<int, std::int64_t> last{-1, 0};
    for (const ParamId param : step.present.list<ParamId>()) {
      const std::pair next{context.manifest.spec(param).group, progress.steps[param.index()] + 1};
      if (std::exchange(last, next) != next) context.policies.update->try_group(to_size(next.first), next.second);
    }
  }

  /// Checks what the ranks have agreed on, and finishes the sums and the norm.
  void complete_gradient(Prepared& prepared, const StepOptions& options, Agreement::Flags flags) {
    if ((flags & objected) != 0) refuse(step.refusal);
    require_settings(options.gradient_factor);
    agreement.unite(step.present);
    if ((flags & objected_if_empty) != 0 && step.present.list<ParamId>().empty()) refuse(step.refusal_if_empty);
    const std::vector<ParamId>& missing = prepared.record.without_gradient = find_missing(step.present);
    if (!missing.empty() && context.settings.missing_gradient == MissingGradient::error) {
      throw UsageError("no rank gave a gradient to " + list_names(context.manifest, missing, 32) +
                       ". Freeze what is not meant to train, or set missing_gradient to skip. "
                       "This step's gradients were dropped");
    }

    try_rule();

    prepared.chunks = chunks_of(step.present);
    std::vector<std::size_t> held;
    std::ranges::copy_if(prepared.chunks, std::back_inserter(held),
                         [&](std::size_t chunk) { return shards[chunk].chunk.held(); });
    std::vector<GradientTotals> tallies;
    if (tally_on_arrival_) {
      sums.complete(held);  // A tensor-parallel part gets zeros if only other parts had a gradient.
      context.streams.order(StreamRole::host, sums.stats_allocation());
      for (const Request& request : agreement.arrivals()) tallies.push_back(arrival_in(request).tally);
    } else {
      tallies = context.peers.all_gather_one(tally(held, prepared.unscale), GradientSummary::awaiting);
    }
    with_no_way_back([&] { prepared.tally = summary_.merge(tallies); });
    if (prepared.tally.disk_failed) homes.require_sound();
    if (prepared.tally.non_finite) prepared.record.non_finite = summary_.list_non_finite(held, prepared.unscale);
  }

  /// Finds whether the step has overflowed. A finite gradient does if the rule's moments could not hold it.
  void judge(Prepared& prepared) {
    StepRecord& record = prepared.record;
    record.outcome = StepOutcome::applied;
    if (!prepared.tally.non_finite) {
      with_no_way_back([&] { record.grad_norm = context.policies.norm->finish(prepared.tally.partial_norm); });
      const double clip = clip_for(context.settings, record.grad_norm);
      if (!(prepared.tally.excess * clip > 1)) return;
      record.non_finite = summary_.list_non_finite(prepared.chunks, prepared.unscale, clip);
      record.too_large = true;
    }
    record.outcome = StepOutcome::overflowed;
    record.grad_norm = std::numeric_limits<double>::infinity();
    // Looked for now, while the ranks are together, in case this turns out to be the skip that is one too many.
    if (progress.futile_skips + 1 >= context.settings.skip_limit)
      prepared.bad_weight = find_bad_weight(context, shards, windows);
  }

  [[nodiscard]] std::vector<std::size_t> filled_chunks() const {
    std::vector<std::size_t> chunks;
    for (std::size_t chunk = 0; chunk < shards.size(); ++chunk) {
      if (step.sums[chunk].filled) chunks.push_back(chunk);
    }
    return chunks;
  }

  /// Completes these sums, and gives what this rank adds to the norm.
  GradientTotals tally(std::span<const std::size_t> chunks, double unscale) {
    sums.complete(chunks);
    context.streams.order(StreamRole::host, sums.stats_allocation());
    GradientTotals own;
    with_no_way_back([&] { own = summary_.tally(chunks, unscale); });
    own.disk_failed = homes.has_failed();
    return own;
  }

  ZEROCORE_DETAIL_RARE void take_verdict(bool vetoing) {
    const Agreement::Flags flags = agreement.rendezvous(
        "the end of the step", (vetoing ? veto : 0) | (step.refusal.empty() ? 0 : objected),
        [&] { return Agreement::Payload{bit_cast<Words>(Arrival{settings_hash(prepared_->factor)})}; });
    bool vetoed = (flags & veto) != 0;
    std::exception_ptr refusal;
    try {
      if (!vetoed) {  // All of these may have changed since the first half.
        agreement.settle_edits();
        if ((flags & objected) != 0) refuse(step.refusal);
        require_settings(prepared_->factor);
        try_rule();
      }
    } catch (const UsageError&) {
      refusal = std::current_exception();
      vetoed = true;
    }
    if (std::optional<Peers>& others = context.connection.norm_peers) {
      vetoed = std::ranges::max(others->all_gather_one(vetoed ? veto : 0, {"arrive at the end of the step"})) == veto;
    }
    if (vetoed) prepared_->record.outcome = StepOutcome::vetoed;
    if (!refusal) return;
    leave_prepared();
    start_afresh();
    std::rethrow_exception(refusal);
  }

  /// Returns false if a new master is known not to be finite, on any rank.
  bool update(const Prepared& prepared) {
    const double factor =
        prepared.unscale * prepared.factor * clip_for(context.settings, prepared.record.grad_norm * prepared.factor);
    Decision decision{prepared.chunks, step.present, factor};
    for (std::size_t chunk = 0; chunk < shards.size(); ++chunk) decision.sum_types.push_back(sums.type_of(chunk));
    executor.run(std::move(decision));
    if (context.settings.defer_update) {
      homes.require_sound();
      return true;
    }
    enum { sound, bad, disk_failed };
    int worst = homes.has_failed() ? disk_failed : executor.has_left_bad_masters() ? bad : sound;
    if (!replicated_ || homes.any_disk())
      worst = std::ranges::max(context.peers.all_gather_one(worst, {"end its update"}));
    if (worst == disk_failed) homes.require_sound();
    if (std::optional<Peers>& others = context.connection.norm_peers)
      worst = std::ranges::max(others->all_gather_one(worst, {"end its update"}));
    return worst == sound;
  }

  GradientSummary summary_;
  /// Every sum is complete once its commits have been served, so one exchange is both the collective call and the norm.
  bool tally_on_arrival_ = std::ranges::none_of(context.layout.chunks(), &Chunk::reduces_at_step);
  /// Every rank makes the same update, and so finds the same faults in it.
  bool replicated_ = std::ranges::all_of(context.layout.chunks(),
                                         [&](const Chunk& chunk) { return chunk.replicas == context.peers.size(); });
  std::optional<Prepared> prepared_;
};

}  // namespace zerocore::detail
