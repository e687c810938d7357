#pragma once

#include <memory>
#include <string_view>

#include <zerocore/function_ref.hpp>
#include <zerocore/options.hpp>
#include <zerocore/step_result.hpp>

namespace zerocore::detail {

struct StepGraph;

/// Takes steps without waiting for the GPU. Such a step is *queued*: it is decided when the compute stream gets to it.
/// An engine has one only where that is possible. See engine/queue/.
class StepQueue {
 public:
  virtual ~StepQueue() = default;

  /// In `step()`. Says whether all ranks queue this step. If not, all go on to Stepper::prepare.
  virtual bool agree(const StepOptions& options) = 0;
  virtual StepResult enqueue(const StepOptions& options) = 0;

  /// Waits for all queued steps, after which the step counts and the scaler are up to date. `call` is what needs them.
  virtual void settle(std::string_view call) = 0;
  /// Around a step that is not queued, on all ranks. The first hands it what queued steps have found wrong.
  virtual void before_ordinary_step() = 0;
  virtual void after_ordinary_step(const StepResult& result) = 0;
  /// At a collective call between steps, which may replace the state.
  virtual void note_meeting() = 0;

  /// See CapturedStep. `capture` is called from outside Engine::run.
  virtual std::shared_ptr<StepGraph> capture(FunctionRef<void(const float*)> work) = 0;
  virtual StepResult replay(const std::shared_ptr<StepGraph>& graph, double gradient_factor) = 0;
};

}  // namespace zerocore::detail
