#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <zerocore/core/core.hpp>
#include <zerocore/handles/captured_step.hpp>
#include <zerocore/handles/gradients.hpp>
#include <zerocore/handles/prepared_step.hpp>
#include <zerocore/handles/weights.hpp>

namespace zerocore {

class OptimizerBase;

namespace detail {
/// The way in for the opt-in headers.
inline Core& core_of(const OptimizerBase& optimizer);
}  // namespace detail

/// An optimizer of any model and any policies. It has all that a training loop needs, so code that takes a reference to
/// it, or owns it through a std::unique_ptr, need not be a template.
///
/// All ranks must make a call that is marked *collective*. While a rank waits in one, it takes part in the all-gathers
/// and reductions that the others still ask for. Calls may come from any thread, one at a time: a call that overlaps
/// another thread's throws a UsageError.
class OptimizerBase {
 public:
  OptimizerBase(const OptimizerBase&) = delete;
  OptimizerBase& operator=(const OptimizerBase&) = delete;
  virtual ~OptimizerBase() { forget_model(); }

  [[nodiscard]] const Manifest& manifest() const { return core()->manifest(); }
  [[nodiscard]] int rank() const { return core()->rank(); }
  [[nodiscard]] int ranks() const { return core()->ranks(); }

  /// What this rank holds now.
  [[nodiscard]] MemoryUsage memory() const { return core()->memory(); }

  /// The factor for the loss. It is constant until the step ends, and is the one that the step divides by.
  [[nodiscard]] float loss_scale() const { return core()->loss_scale(); }

  /// The memory that weights and gradients are seen in.
  [[nodiscard]] Memory device_memory() const { return core()->device_memory(); }

  /// Whether views of a parameter have the type `T`.
  template <Number T>
  [[nodiscard]] bool has_type(ParamId param) const {
    return (manifest().spec(param).keep_fp32 ? detail::DataType::f32 : policies().precision) == detail::data_type<T>;
  }

  /// Whether a unit's weights are always whole, at one address, as they are below stage 3.
  [[nodiscard]] bool resident(UnitId unit) const { return core()->resident(unit); }

  /// Whether a unit lives on this rank. Using one that does not is a UsageError.
  [[nodiscard]] bool holds(UnitId unit) const { return manifest().lives_on(unit, rank()); }

  [[nodiscard]] Weights gather(UnitId unit) { return core()->gather(unit); }

  /// On all ranks. Keeps a unit gathered with no handle, for a model that has `weights_arrived` and `weights_left`.
  /// Calls that change weights are then allowed: they let go of it first, and gather it again before they return.
  void keep_gathered(UnitId unit) { core()->keep_gathered(unit); }

  /// Undoes `keep_gathered`, on all ranks.
  void stop_keeping(UnitId unit) { core()->stop_keeping(unit); }

  [[nodiscard]] Pass begin_pass() { return Pass(core()); }

  /// Collective. Takes the sum over passes and the mean over ranks, then unscales, clips and updates. On a GPU it
  /// may only queue that work, if the last step's result was not read. Its errors then come from a later step.
  StepResult step(const StepOptions& options = {}) {
    const detail::ThreadGate::Call inside(core()->gate());
    if (const std::optional<StepResult> queued = core_->queue_step(options)) return *queued;
    return prepare("step()", options, false, false).apply();
  }

  /// Collective, between steps, on a CudaDevice. Captures a CUDA graph of `work(loss_scale)`, and runs nothing. The
  /// work takes a step's passes on this thread and the model's stream, and ends with `step()`. Its kernels read the
  /// loss scale from that address.
  [[nodiscard]] CapturedStep capture_step(detail::FunctionRef<void(const float* loss_scale)> work) {
    return {core(), core()->capture_step(work)};
  }

  /// The first half of `step`, after which the caller can see the norm and decide.
  [[nodiscard]] PreparedStep prepare_step(const StepOptions& options = {}) {
    return prepare("prepare_step()", options, false, true);
  }

  /// Stands in for `step` on this rank, as after an exception in a backward pass. All ranks drop their sums.
  /// Right after an exception has dropped a PreparedStep, it ends that step instead, as a skip.
  StepResult discard_gradients() {
    const detail::ThreadGate::Call inside(core()->gate());
    if (std::optional<StepResult> skipped = core_->end_interrupted_step()) return *skipped;
    return prepare("discard_gradients()", {}, true, false).skip();
  }

  /// Between steps, on all ranks. Gradients for a frozen parameter are accepted and ignored.
  void freeze(ParamId param) { core()->set_frozen("freeze()", param, true); }
  void unfreeze(ParamId param) { core()->set_frozen("unfreeze()", param, false); }
  [[nodiscard]] bool frozen(ParamId param) const { return core()->frozen(param); }

  /// How many updates a parameter has had. Steps in which it had no gradient do not count.
  [[nodiscard]] std::int64_t step_count(ParamId param) const { return core()->step_count(param); }

  /// How many steps have been applied, counting those before a checkpoint that was loaded.
  [[nodiscard]] std::int64_t applied_steps() const { return core()->applied_steps(); }

  /// Collective. The whole fp32 master, whichever ranks hold it or its parts; for an untrainable parameter, its weight.
  [[nodiscard]] std::vector<float> read(ParamId param) { return core()->read(param); }

  /// Collective. One of a parameter's moments, whole and in fp32, by the name that its rule gives it: "exp_avg".
  [[nodiscard]] std::vector<float> read_moment(ParamId param, std::string_view name) {
    return core()->read_moment(param, name);
  }

  /// Collective, after `prepare_step` and before its `apply` or `skip`. The whole gradient: reduced over passes and
  /// ranks and unscaled, but not clipped. It is empty if no rank gave the parameter one.
  [[nodiscard]] std::vector<float> read_gradient(ParamId param) { return core()->read_gradient(param); }

  /// Collective, between steps. While true, gathers, `read` and `export_weights` give the moving average in place of
  /// the weights, and training, `write`, `save` and `load` are refused. Masters that round wait in host memory
  /// meanwhile.
  void use_average(bool using_average) { core()->use_average(using_average); }

  /// Collective, between steps, at which all ranks give the same values. Sets the master and the weight.
  /// The values must be finite, but for infinities in an untrainable parameter.
  void write(ParamId param, std::span<const float> values) { core()->write(param, values); }

  /// Collective, between steps. Gives back the device's memory, and keeps the state in host memory meanwhile. Until
  /// `wake` the optimizer refuses all work but `barrier`, and `gather` if it has kept the weights.
  void sleep(const SleepOptions& options = {}) { core()->sleep(options); }

  /// Collective. Training goes on to the same bits, but weights that were not kept may be at other addresses. If any
  /// rank has no room, all throw OutOfMemory and stay asleep. It does nothing to an optimizer that is awake.
  void wake() { core()->wake(); }
  [[nodiscard]] bool asleep() const { return core()->asleep(); }

  /// Collective. Ranks that have made different calls need one before any collective of their own.
  void barrier(std::optional<Seconds> timeout = {}) { core()->barrier(timeout); }

  [[nodiscard]] std::size_t group_count() const { return policies().update->group_count(); }

  /// One of a group's settings, by the name that its Hyper's `fields` gives it. Any other name is a UsageError.
  [[nodiscard]] double setting(std::size_t group, std::string_view name) const { return field(group, name).value(); }

  /// Between steps, on all ranks alike.
  void set_setting(std::size_t group, std::string_view name, double value) { field(group, name).assign(value); }

  /// The setting "lr".
  [[nodiscard]] double learning_rate(std::size_t group = 0) const { return setting(group, "lr"); }
  void set_learning_rate(std::size_t group, double rate) {
    check_rate_alone(checked_group(group), rate);
    set_setting(group, "lr", rate);
  }

  /// Of every group. But if the optimizer's Config has a DeepSpeed file, and `rate` is what that file's `learning_rate`
  /// has just given, each group gets its own rate for that step.
  void set_learning_rate(double rate) {
    for (std::size_t group = 0; group < group_count(); ++group) set_setting(group, "lr", rate_among_all(group, rate));
  }

  /// The optimizer's own instance of a policy. If it has none of this type, that is a UsageError.
  template <class Policy>
  [[nodiscard]] const Policy& policy() const {
    core()->settle("policy()");
    return policies().instance<Policy>();
  }

 protected:
  OptimizerBase(detail::Composition&& composition, const detail::Settings& settings, const detail::ModelHooks& hooks)
      : core_(detail::Core::create(std::move(composition), settings, hooks)) {
    claim();
  }
  OptimizerBase(OptimizerBase&& other) noexcept : core_(std::move(other.core_)) { claim(); }

  OptimizerBase& operator=(OptimizerBase&& other) noexcept {
    if (this == &other) return *this;
    forget_model();
    core_ = std::move(other.core_);
    claim();
    return *this;
  }

  [[nodiscard]] const std::shared_ptr<detail::Core>& core() const {
    if (!core_) throw UsageError("this optimizer was moved from");
    return core_;
  }

  /// A constructor's last act.
  template <class M>
  void attach(M& model);

  /// `Group` is the type in which the groups' settings are kept.
  template <class Group>
  [[nodiscard]] Group& group_as(std::size_t index) const {
    return static_cast<Group*>(policies().update->groups())[checked_group(index)];
  }

 private:
  friend detail::Core& detail::core_of(const OptimizerBase& optimizer);

  /// For an optimizer whose groups follow a schedule. Each is given what `set_learning_rate` was.
  [[nodiscard]] virtual double rate_among_all(std::size_t, double rate) const { return rate; }
  virtual void check_rate_alone(std::size_t, double) const {}

  [[nodiscard]] detail::Composition& policies() const { return core()->policies(); }

  [[nodiscard]] std::size_t checked_group(std::size_t index) const {
    if (index < group_count()) return index;
    detail::fail<UsageError>("unknown group ", index, ": the options have groups 0 to ", group_count() - 1);
  }

  [[nodiscard]] detail::Field field(std::size_t group, std::string_view name) const {
    return detail::find_field(policies().update->group_fields(checked_group(group)), name);
  }

  void claim() noexcept {
    if (core_) core_->owner = this;
  }

  void forget_model() noexcept {
    if (core_) core_->forget_model();
  }

  PreparedStep prepare(const char* call, const StepOptions& options, bool discarding, bool in_halves) {
    return {core(), core()->prepare_step(call, options, discarding, in_halves)};
  }

  std::shared_ptr<detail::Core> core_;
};

/// A model's way back to its optimizer, wherever that is moved. It is valid from `attached` to the end of `detaching`.
class OptimizerRef {
 public:
  explicit OptimizerRef(const detail::Core& core) : core_(&core) {}

  OptimizerBase& operator*() const { return *core_->owner; }
  OptimizerBase* operator->() const { return core_->owner; }

 private:
  const detail::Core* core_;
};

template <class M>
void OptimizerBase::attach([[maybe_unused]] M& model) {
  if constexpr (requires(const OptimizerRef& self) { ModelTraits<M>::attached(model, self); }) {
    ModelTraits<M>::attached(model, OptimizerRef(*core()));
  }
}

inline detail::Core& detail::core_of(const OptimizerBase& optimizer) { return *optimizer.core(); }

}  // namespace zerocore

#if defined(ZEROCORE_DETAIL_DEFINES_CORE)
#include <zerocore/core/core.ipp>
#endif
