#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include <zerocore/engine/step/step_result.hpp>
#include <zerocore/engine/thread_gate.hpp>
#include <zerocore/model/manifest.hpp>
#include <zerocore/numeric/half.hpp>

namespace zerocore::detail {

struct OpenGradients;

/// A gradient that the framework owns.
struct GivenGradient {
  ParamId param;
  const void* data;
  std::int64_t size;
  DataType type;
};

/// All that the handles ask of the engine. Their public functions state the contracts.
class HandleCalls {
 public:
  virtual ~HandleCalls() = default;

  [[nodiscard]] virtual const Manifest& manifest() const = 0;
  [[nodiscard]] virtual ThreadGate& gate() = 0;

  // For Weights.
  virtual void acquire(UnitId unit) = 0;
  [[nodiscard]] virtual const std::byte* address(UnitId unit, ParamId param, DataType type) const = 0;
  virtual void release(UnitId unit) noexcept = 0;

  // For Pass.
  virtual void begin_pass() = 0;
  virtual void finish_pass() = 0;
  virtual void drop_pass() noexcept = 0;

  // For Gradients.
  virtual std::shared_ptr<OpenGradients> open(UnitId unit) = 0;
  virtual std::byte* view(OpenGradients& opened, ParamId param, DataType type) = 0;
  virtual void add(OpenGradients& opened, std::span<const GivenGradient> given) = 0;
  virtual void mark_unused(OpenGradients& opened, ParamId param) = 0;
  virtual void commit(OpenGradients& opened) = 0;
  virtual void drop(OpenGradients& opened) noexcept = 0;

  // For PreparedStep.
  [[nodiscard]] virtual bool is_prepared() const = 0;
  virtual StepResult conclude_step(const char* call, bool vetoing) = 0;
  /// A prepared step that is dropped counts as skipped. The next call does what a destructor may not: it tells the
  /// other ranks, or throws TrainingStalled.
  virtual void drop_prepared_step(bool by_exception) noexcept = 0;
};

}  // namespace zerocore::detail
