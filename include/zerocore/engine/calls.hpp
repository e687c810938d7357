#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <zerocore/engine/binding/composition.hpp>
#include <zerocore/engine/occupancy.hpp>
#include <zerocore/engine/options.hpp>
#include <zerocore/engine/step/step_result.hpp>
#include <zerocore/numeric/half.hpp>

namespace zerocore {
class OptimizerBase;
class Weights;
}  // namespace zerocore

namespace zerocore::detail {

struct Opening;

/// A gradient that the framework owns.
struct GivenGradient {
  ParamId param;
  const void* data;
  std::int64_t size;
  DataType type;
};

/// All that an optimizer and its handles ask of the engine. A file that only calls an optimizer therefore does not
/// compile the engine. The public functions of the same names state the contracts.
class Calls {
 public:
  virtual ~Calls() = default;

  OptimizerBase* owner = nullptr;

  [[nodiscard]] virtual const Manifest& manifest() const = 0;
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int ranks() const = 0;
  [[nodiscard]] virtual Composition& policies() const = 0;
  [[nodiscard]] virtual Occupancy& occupancy() = 0;
  [[nodiscard]] virtual MemoryUsage memory() const = 0;
  [[nodiscard]] virtual Memory device_memory() const = 0;
  [[nodiscard]] virtual float loss_scale() const = 0;
  [[nodiscard]] virtual bool resident(UnitId unit) const = 0;
  [[nodiscard]] virtual bool frozen(ParamId param) const = 0;
  [[nodiscard]] virtual std::int64_t step_count(ParamId param) const = 0;

  virtual Weights gather(UnitId unit) = 0;
  virtual void keep_gathered(UnitId unit) = 0;
  virtual void stop_keeping(UnitId unit) = 0;
  virtual void set_frozen(const char* call, ParamId param, bool freezing) = 0;
  virtual std::vector<float> read(ParamId param) = 0;
  virtual std::vector<float> read_moment(ParamId param, std::string_view name) = 0;
  virtual std::vector<float> read_gradient(ParamId param) = 0;
  virtual void use_average(bool using_average) = 0;
  virtual void write(ParamId param, std::span<const float> values) = 0;
  virtual void sleep(const SleepOptions& options) = 0;
  virtual void wake() = 0;
  [[nodiscard]] virtual bool asleep() const = 0;
  virtual void barrier(std::optional<Seconds> timeout) = 0;
  /// Handles may outlive the optimizer, and the model.
  virtual void forget_model() noexcept = 0;

  // For Weights.
  virtual void acquire(UnitId unit) = 0;
  [[nodiscard]] virtual const std::byte* address(UnitId unit, ParamId param, DataType type) const = 0;
  virtual void release(UnitId unit) noexcept = 0;

  // For Pass.
  virtual void begin_pass() = 0;
  virtual void finish_pass() = 0;
  virtual void drop_pass() noexcept = 0;

  // For Gradients.
  virtual std::shared_ptr<Opening> open(UnitId unit) = 0;
  virtual std::byte* view(Opening& opening, ParamId param, DataType type) = 0;
  virtual void add(Opening& opening, std::span<const GivenGradient> given) = 0;
  virtual void mark_unused(Opening& opening, ParamId param) = 0;
  virtual void commit(Opening& opening) = 0;
  virtual void drop(Opening& opening) noexcept = 0;

  // For PreparedStep.
  virtual StepResult prepare_step(const char* call, const StepOptions& options, bool discarding, bool in_halves) = 0;
  [[nodiscard]] virtual bool is_prepared() const = 0;
  virtual StepResult conclude_step(const char* call, bool vetoing) = 0;
  /// A prepared step that is dropped counts as skipped. The next call does what a destructor may not: it tells the
  /// other ranks, or throws TrainingStalled.
  virtual void drop_prepared_step(bool by_exception) noexcept = 0;
  /// If an exception has just dropped a prepared step, ends that. The handler's `discard_gradients` means this step:
  /// joining the other ranks' next one would leave this rank a step ahead of them.
  virtual std::optional<StepResult> end_interrupted_step() = 0;

  // For step_together.
  /// What the norm policy has made of the prepared gradient, before `finish`.
  [[nodiscard]] virtual double partial_norm() const = 0;
  /// Makes the prepared step clip by another norm than its own.
  virtual void set_grad_norm(double norm) = 0;
};

}  // namespace zerocore::detail
