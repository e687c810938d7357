#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <zerocore/engine/binding/composition.hpp>
#include <zerocore/engine/interfaces/handle_calls.hpp>
#include <zerocore/engine/options.hpp>

namespace zerocore {
class OptimizerBase;
class Weights;
}  // namespace zerocore

namespace zerocore::detail {

class AdapterAccess;
class StateAccess;

/// All that an optimizer asks of the engine. A file that only calls an optimizer therefore does not compile the engine.
/// The public functions of the same names state the contracts.
class Calls : public HandleCalls {
 public:
  OptimizerBase* owner = nullptr;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int ranks() const = 0;
  [[nodiscard]] virtual Composition& policies() const = 0;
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

  virtual StepResult prepare_step(const char* call, const StepOptions& options, bool discarding, bool in_halves) = 0;
  /// If an exception has just dropped a prepared step, ends that. The handler's `discard_gradients` means this step:
  /// joining the other ranks' next one would leave this rank a step ahead of them.
  virtual std::optional<StepResult> end_interrupted_step() = 0;

  // For step_together.
  /// What the norm policy has made of the prepared gradient, before `finish`.
  [[nodiscard]] virtual double partial_norm() const = 0;
  /// Makes the prepared step clip by another norm than its own.
  virtual void set_grad_norm(double norm) = 0;

  // For the opt-in headers.
  virtual StateAccess& state_access() = 0;
  virtual AdapterAccess& adapter_access() = 0;
};

}  // namespace zerocore::detail
