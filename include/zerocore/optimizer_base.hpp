#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <new>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/handles/gradients.hpp>
#include <zerocore/handles/prepared_step.hpp>
#include <zerocore/handles/weights.hpp>

namespace zerocore {
namespace detail {
struct Access;
}

/// All of ShardedOptimizer that does not depend on the model or the policies. Code that takes a reference to this
/// works with any composition, and need not be a template.
///
/// A *meeting* is a call that all ranks must make: it serves the others until all have arrived. Calls may come from any
/// thread, one at a time: a call that overlaps another thread's throws a UsageError.
class OptimizerBase {
 public:
  OptimizerBase(const OptimizerBase&) = delete;
  OptimizerBase& operator=(const OptimizerBase&) = delete;

  [[nodiscard]] const Manifest& manifest() const { return engine()->context.manifest; }
  [[nodiscard]] int rank() const { return engine()->context.peers.rank(); }
  [[nodiscard]] int ranks() const { return engine()->context.peers.size(); }

  /// What this rank holds now.
  [[nodiscard]] MemoryUsage memory() const { return engine()->context.allocator.usage(); }

  /// The factor for the loss. It is constant until the step ends, and is the one that the step divides by.
  [[nodiscard]] float loss_scale() const { return engine()->step.loss_scale; }

  /// The memory that weights and gradients are seen in.
  [[nodiscard]] Memory device_memory() const { return engine()->context.queues.device_memory(); }

  /// Whether views of a parameter have the type `T`.
  template <Number T>
  [[nodiscard]] bool has_type(ParamId param) const {
    return (manifest().spec(param).keep_fp32 ? detail::DataType::f32 : engine_->context.formats.precision) ==
           detail::data_type<T>;
  }

  /// Whether a unit's weights are always whole, at one address, as they are below stage 3.
  [[nodiscard]] bool resident(UnitId unit) const {
    static_cast<void>(manifest().name(unit));  // checks the id
    return !engine_->weights.is_sharded(unit);
  }

  [[nodiscard]] Weights gather(UnitId unit) { return detail::gather(engine(), unit); }

  /// On all ranks. Keeps a unit gathered with no handle, for a model that has `weights_arrived` and `weights_left`.
  /// Calls that change weights are then allowed: they let go of it first, and gather it again before they return.
  void keep_gathered(UnitId unit) {
    const detail::Occupancy::Call inside(engine()->context.occupancy);
    detail::pin(engine_, unit);
    if (std::ranges::count(engine_->kept, unit) == 0) engine_->kept.push_back(unit);
  }

  /// Undoes `keep_gathered`, on all ranks.
  void stop_keeping(UnitId unit) {
    const detail::Occupancy::Call inside(engine()->context.occupancy);
    if (std::erase(engine_->kept, unit) > 0) detail::unpin(*engine_, unit);
  }

  [[nodiscard]] Pass begin_pass() { return Pass(engine()); }

  /// A meeting. Takes the sum over passes and the mean over ranks, then unscales, clips and updates.
  StepResult step(const StepOptions& options = {}) {
    const detail::Occupancy::Call inside(engine()->context.occupancy);
    return prepare("step()", options, false).apply();
  }

  /// The first half of `step`, after which the caller can see the norm and decide.
  [[nodiscard]] PreparedStep prepare_step(const StepOptions& options = {}) {
    return prepare("prepare_step()", options, false);
  }

  /// Stands in for `step` on this rank, as after an exception in a backward pass. All ranks drop their sums.
  /// Right after an exception has dropped a PreparedStep, it ends that step instead, as a skip.
  StepResult discard_gradients() {
    const detail::Occupancy::Call inside(engine()->context.occupancy);
    if (std::optional<StepResult> skipped = engine_->end_interrupted_step()) return *std::move(skipped);
    return prepare("discard_gradients()", {}, true).skip();
  }

  /// Between steps, on all ranks. Gradients for a frozen parameter are accepted and ignored.
  void freeze(ParamId param) { set_frozen("freeze()", param, true); }
  void unfreeze(ParamId param) { set_frozen("unfreeze()", param, false); }
  [[nodiscard]] bool frozen(ParamId param) const {
    return !manifest().spec(param).trainable || engine_->progress.frozen.contains(param.index());
  }

  /// How many updates a parameter has had. Steps in which it had no gradient do not count.
  [[nodiscard]] std::int64_t step_count(ParamId param) const {
    return manifest().spec(param).trainable ? engine_->progress.steps[param.index()] : 0;
  }

  /// A meeting. The whole fp32 master; for an untrainable parameter, its weight.
  [[nodiscard]] std::vector<float> read(ParamId param) {
    const std::string call = "read(" + detail::in_quotes(manifest().name(param)) + ")";
    const auto values = std::make_shared<std::vector<float>>();
    try {
      values->resize(detail::to_size(manifest().size(param)));
    } catch (const std::bad_alloc&) {
      throw engine_->context.allocator.shortage(Memory::host, 4 * manifest().size(param), "the result of " + call);
    }
    engine_->run([&] {
      engine_->agreement.meet(call);
      engine_->agreement.settle_edits();
      engine_->masters.read(param, values);
    });
    return std::move(*values);
  }

  /// A meeting, between steps, at which all ranks give the same values. Sets the master and the weight.
  /// The values must be finite, but for infinities in an untrainable parameter.
  void write(ParamId param, std::span<const float> values) {
    const std::string call = "write(" + detail::in_quotes(manifest().name(param)) + ")";
    if (std::ssize(values) != manifest().size(param)) {
      throw UsageError(
          detail::text(call, " was given ", values.size(), " values for ", manifest().size(param), " elements"));
    }
    const auto change = [&] {
      engine_->require_at_rest(call);
      engine_->meet_between_steps(call);
      engine_->masters.require_same_and_finite(param, values, call);
      engine_->masters.write(param, values);
    };
    detail::changing_weights(engine_, [&] { engine_->run(change); });
  }

  /// A meeting. Ranks that have made different calls need one before any collective of their own.
  void barrier(std::optional<Seconds> timeout = {}) {
    const detail::Occupancy::Call inside(engine()->context.occupancy);
    const detail::Peers::Patience patience(engine()->context.peers, timeout);
    engine_->run([&] { engine_->agreement.meet("barrier()"); });
  }

 protected:
  explicit OptimizerBase(std::shared_ptr<detail::Engine> engine) : engine_(std::move(engine)) { claim(); }
  OptimizerBase(OptimizerBase&& other) noexcept : engine_(std::move(other.engine_)) { claim(); }
  ~OptimizerBase() { forget_model(); }

  OptimizerBase& operator=(OptimizerBase&& other) noexcept {
    if (this == &other) return *this;
    forget_model();
    engine_ = std::move(other.engine_);
    claim();
    return *this;
  }

  [[nodiscard]] const std::shared_ptr<detail::Engine>& engine() const {
    if (!engine_) throw UsageError("this optimizer was moved from");
    return engine_;
  }

 private:
  friend detail::Access;

  void claim() noexcept {
    if (engine_) engine_->owner = this;
  }

  /// Handles may outlive the optimizer, and the model.
  void forget_model() noexcept {
    if (!engine_) return;
    const detail::Occupancy::Call inside(engine_->context.occupancy, {});
    if (engine_->model.detaching) engine_->model.detaching();
    for (const UnitId unit : std::exchange(engine_->kept, {})) detail::unpin(*engine_, unit);
    engine_->model = {};
    engine_->context.adapter = {};
  }

  PreparedStep prepare(const char* call, const StepOptions& options, bool discarding) {
    return engine()->run([&] {
      engine_->require_at_rest(call);
      engine_->stepper.prepare(options, discarding);
      return PreparedStep(engine_);
    });
  }

  void set_frozen(const char* call, ParamId param, bool freezing) {
    if (!manifest().spec(param).trainable) {
      if (freezing) return;
      throw UsageError("parameter " + detail::in_quotes(manifest().name(param)) +
                       " has trainable = false, so it cannot be unfrozen");
    }
    engine_->run([&] {
      engine_->require_not_prepared(call);
      engine_->require_no_pass(call);
      if (engine_->step.committed)
        throw UsageError(detail::text(call, " was called with gradients pending: step() first"));
      freezing ? engine_->progress.frozen.insert(param.index()) : engine_->progress.frozen.erase(param.index());
    });
  }

  std::shared_ptr<detail::Engine> engine_;
};

/// A model's way back to its optimizer, wherever that is moved. It is valid from `attached` to the end of `detaching`.
class OptimizerRef {
 public:
  explicit OptimizerRef(const detail::Engine& engine) : engine_(&engine) {}

  OptimizerBase& operator*() const { return *engine_->owner; }
  OptimizerBase* operator->() const { return engine_->owner; }

 private:
  const detail::Engine* engine_;
};

namespace detail {

/// The way in for the opt-in headers.
struct Access {
  static const std::shared_ptr<Engine>& engine(const OptimizerBase& optimizer) { return optimizer.engine(); }
};

}  // namespace detail
}  // namespace zerocore
