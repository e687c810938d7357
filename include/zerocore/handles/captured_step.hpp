#pragma once

#include <memory>
#include <utility>

#include <zerocore/handles/handle.hpp>

namespace zerocore {

/// A whole step as a CUDA graph: the model's passes, the transfers, the decision and the update.
class CapturedStep : detail::Handle<CapturedStep> {
 public:
  /// Use ShardedOptimizer::capture_step.
  CapturedStep(const std::shared_ptr<detail::Core>& core, std::shared_ptr<detail::StepGraph> graph)
      : Handle(core), graph_(std::move(graph)) {}

  CapturedStep(CapturedStep&&) noexcept = default;
  CapturedStep& operator=(CapturedStep&&) noexcept = default;
  ~CapturedStep() { end(); }

  /// On all ranks, between steps. Queues the step on the model's stream, with the groups' present settings. It waits
  /// for no other rank, and for the GPU only if that is 8 steps behind. See StepOptions for the factor.
  StepResult replay(double gradient_factor = 1) { return core("replay()")->replay(graph_, gradient_factor); }

 private:
  friend Handle;

  void drop(detail::Core&) noexcept { graph_.reset(); }

  std::shared_ptr<detail::StepGraph> graph_;
};

}  // namespace zerocore
