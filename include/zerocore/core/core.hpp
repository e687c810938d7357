#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <zerocore/binding/composition.hpp>
#include <zerocore/engine/thread_gate.hpp>
#include <zerocore/function_ref.hpp>
#include <zerocore/model/given_gradient.hpp>
#include <zerocore/model/model_hooks.hpp>
#include <zerocore/options.hpp>
#include <zerocore/step_result.hpp>

namespace zerocore {
class OptimizerBase;
class ParamGradient;
struct Moment;
}  // namespace zerocore

namespace zerocore::detail {

struct AdapterHooks;
struct CallKind;
struct Chunk;
struct Connection;
struct Engine;
struct Formats;
class Layout;
struct ModelBuffer;
struct OpenGradients;
class Peers;
struct Piece;
struct Progress;
struct StateField;
struct StepGraph;

/// What a collective call of the checkpoint code is going to do with the state.
enum class Purpose {
  other,         ///< Nothing. It may come at any time.
  read_weights,  ///< The masters first take in what the framework has written to the weights.
  save,          ///< No gradients may be pending, and all ranks must hold the same settings.
  overwrite,     ///< No gradients may be pending, and no handle may be live.
  restore,       ///< As `overwrite`, and it is allowed after a load that failed half-way.
};

/// The one way into the engine. It checks each call, and hands it to the engine's components. An optimizer and its
/// handles share it, and their functions of the same names state the contracts.
class Core : public std::enable_shared_from_this<Core> {
 public:
  using Work = FunctionRef<void()>;

  OptimizerBase* owner = nullptr;

  /// All ranks construct theirs together. If any fails, all do.
  static std::shared_ptr<Core> create(Composition&& policies, const Settings& settings, const ModelHooks& hooks);
  Core(Composition&& policies, const Settings& settings, const ModelHooks& hooks);
  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;
  ~Core();

  // In core.ipp.
  [[nodiscard]] const Manifest& manifest() const;
  [[nodiscard]] Composition& policies() const;
  [[nodiscard]] ThreadGate& gate() const;
  [[nodiscard]] Peers& peers() const;
  [[nodiscard]] int rank() const;
  [[nodiscard]] int ranks() const;
  [[nodiscard]] MemoryUsage memory() const;
  [[nodiscard]] Memory device_memory() const;
  /// Handles may outlive the optimizer, and the model.
  void forget_model() noexcept;

  // In weight_calls.ipp.
  [[nodiscard]] bool resident(UnitId unit) const;
  Weights gather(UnitId unit);
  void acquire(UnitId unit);
  [[nodiscard]] const std::byte* address(UnitId unit, ParamId param, DataType type) const;
  void release(UnitId unit) noexcept;
  void keep_gathered(UnitId unit);
  void stop_keeping(UnitId unit);
  /// Keeps a gathered unit after its handles end, until `unpin`. False if it is kept already.
  bool pin(UnitId unit);
  void unpin(UnitId unit) noexcept;
  std::vector<float> read(ParamId param);
  std::vector<float> read_moment(ParamId param, std::string_view name);
  std::vector<float> read_gradient(ParamId param);
  void write(ParamId param, std::span<const float> values);
  void use_average(bool using_average);
  void sleep(const SleepOptions& options);
  void wake();
  [[nodiscard]] bool asleep() const;

  // In step_calls.ipp.
  [[nodiscard]] float loss_scale() const;
  [[nodiscard]] std::int64_t step_count(ParamId param) const;
  [[nodiscard]] std::int64_t applied_steps() const;
  [[nodiscard]] bool frozen(ParamId param) const;
  void set_frozen(const char* call, ParamId param, bool freezing);
  void begin_pass();
  void finish_pass();
  void drop_pass() noexcept;
  std::shared_ptr<OpenGradients> open(UnitId unit);
  std::byte* view(OpenGradients& opened, ParamId param, DataType type);
  void add(OpenGradients& opened, std::span<const ParamGradient> gradients);
  void mark_unused(OpenGradients& opened, ParamId param);
  void commit(OpenGradients& opened);
  void drop(OpenGradients& opened) noexcept;
  /// Nothing if the step has to be prepared and concluded.
  std::optional<StepResult> queue_step(const StepOptions& options);
  std::shared_ptr<StepGraph> capture_step(FunctionRef<void(const float*)> work);
  StepResult replay(const std::shared_ptr<StepGraph>& graph, double gradient_factor);
  /// Before the policies' state is looked at. It waits for queued steps.
  void settle(std::string_view call) const;
  StepResult prepare_step(const char* call, const StepOptions& options, bool discarding, bool in_halves);
  [[nodiscard]] bool is_prepared() const;
  /// What the norm policy has made of the prepared gradient, before `finish`.
  [[nodiscard]] double partial_norm() const;
  /// Makes the prepared step clip by another norm than its own.
  void set_grad_norm(double norm);
  void scale_prepared_gradient(double factor);
  StepResult conclude_step(const char* call, bool vetoing);
  void drop_prepared_step(bool by_exception) noexcept;
  /// If an exception has just dropped a prepared step, ends that. The handler's `discard_gradients` means this step:
  /// joining the other ranks' next one would leave this rank a step ahead of them.
  std::optional<StepResult> end_interrupted_step();
  void barrier(std::optional<Seconds> timeout);

  // In state_calls.ipp: for checkpoints and traces, a description of the state, and this rank's shards of it in fp32.
  [[nodiscard]] const Layout& layout() const;
  [[nodiscard]] const Formats& formats() const;
  [[nodiscard]] std::span<const Moment> moments(const Chunk& chunk) const;
  [[nodiscard]] const Settings& settings() const;
  [[nodiscard]] Progress& progress() const;
  [[nodiscard]] std::vector<ModelBuffer> model_buffers() const;
  [[nodiscard]] OutOfMemory host_shortage(std::int64_t bytes, const std::string& purpose) const;
  /// Waits until all ranks have made this call, and then does the work. The calls below are for use in there.
  void collectively(const std::string& call, Purpose purpose, Work work);
  /// More work of a collective call, for which the ranks have waited already.
  void proceed(const std::string& call, Work work);
  /// `first` counts from the start of the parameter. See Windows for the ranges that are allowed.
  void read_state(const Piece& piece, StateField field, std::int64_t first, std::span<float> values);
  /// The name of the moment that a parameter's rule keeps for each row, or none.
  [[nodiscard]] std::string_view row_moment(ParamId param) const;
  /// See RowMoments.
  std::vector<float> read_row_moment(ParamId param, bool on_all_ranks);
  void write_row_moment(ParamId param, std::span<const float> rows);
  /// Throws if this rank's disk has failed, so that what was read is wrong; with `on_all_ranks`, if any rank's has.
  void require_sound(bool on_all_ranks);
  /// Has every rank overwrite its shards, and spreads the new weights. If any rank fails, all are partly loaded.
  /// That makes working weights exact. `overwrite_working` may then write others, on all ranks or none.
  void replace(const std::string& call, Work overwrite, Work overwrite_working = {});
  /// These two are for use in `replace`. The second is for masters that have no history: see Windows::start_from.
  void write_state(const Piece& piece, StateField field, std::int64_t first, std::span<float> values);
  void start_from(const Piece& piece, std::int64_t first, std::span<float> values);
  /// Forgets what has happened since the last step, and takes the scaler's scale and the progress's seed anew.
  void restart_step();
  /// The call that failed with the state partly replaced. It is empty if none has.
  [[nodiscard]] const std::string& partly_loaded_by() const;

  // In adapter_calls.ipp: for the LibTorch adapter, and the Python package on top of it.
  void set_hooks(AdapterHooks hooks);
  [[nodiscard]] bool needs_gather_at_each_use(UnitId unit) const;
  /// Whether gathering it now takes no other rank.
  [[nodiscard]] bool can_gather_alone(UnitId unit) const;
  /// On this rank, in this step.
  [[nodiscard]] bool has_gradient(ParamId param) const;
  /// Makes the step throw a UsageError on all ranks: always, or only if no rank has a gradient. The first reason
  /// counts.
  void refuse_step(bool only_if_empty, FunctionRef<std::string()> reason);
  /// On all ranks, in AdapterHooks::settle_edits. Throws a UsageError if their results differ or are not finite.
  void edit_masters(ParamId param, FunctionRef<void(std::span<float>)> edit);
  /// Whether this rank has committed gradients in this step, and whether it has dropped a pass unfinished.
  [[nodiscard]] bool has_committed() const;
  [[nodiscard]] bool has_abandoned() const;
  /// As `read` and `write`, for any of a parameter's arrays.
  std::vector<float> read_field(ParamId param, StateField field);
  void write_field(ParamId param, StateField field, std::span<const float> values);
  /// For a rank that waits in `call`, a collective of the program's own on all ranks. If another rank waits for this
  /// one here instead, serves it and returns true. If that rank is in a collective call, both throw a UsageError.
  bool serve_during(std::string_view call);
  /// On all ranks, before each such collective that blocks, and after each of any kind.
  void enter_outside_collective(std::string_view call);
  void leave_outside_collective();

 private:
  /// Wraps every call that may change weights, and tells the model. It lets go of the units that are kept, resident
  /// ones too: on an accelerator, that makes the change wait for the model's work, and its next work for the change.
  void changing_weights(Work change);
  /// The same, for a collective call between steps.
  void change_between_steps(const CallKind& kind, std::string_view call, Work change);

  std::unique_ptr<Connection> connection_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace zerocore::detail
