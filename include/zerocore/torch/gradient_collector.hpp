#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <zerocore/torch/binding.hpp>

namespace zerocore::detail::libtorch {

/// Moves each gradient into the optimizer soon after autograd has it, so that a module's gradients never exist all at
/// once. A unit is committed when all that it expects have come, or else at the end of the pass.
class GradientCollector {
 public:
  explicit GradientCollector(Binding& binding) : binding_(binding) {}

  void begin() {
    const std::scoped_lock lock(binding_.mutex);
    if (pass_) throw UsageError("TorchModel::backward() was called during another: nest with Tensor::backward()");
    pass_.emplace(binding_.optimizer->begin_pass());
  }

  /// Autograd may report a parameter more than once in a pass, never, or with no gradient.
  void collect(ParamId param) {
    const Parameter& parameter = binding_.parameters[param.index()];
    const at::Tensor gradient = std::exchange(parameter.tensor().mutable_grad(), {});
    const std::scoped_lock lock(binding_.mutex);
    const ActingFor acting(binding_.thread);
    if (!pass_ && RunningPass::current() != nullptr) return pass_over(parameter, gradient);
    if (!pass_) parameter.refuse("got a gradient outside a pass: call model.backward(loss), not loss.backward()");
    binding_.require_stream();

    const UnitId unit = binding_.optimizer->manifest().unit(param);
    auto open = open_.find(unit);
    if (open == open_.end()) open = open_.emplace(unit, Open{pass_->open(unit), expected(unit)}).first;
    if (gradient.defined()) add(open->second, param, gradient.detach().to_dense().contiguous());
    if (--open->second.awaited > 0) return;
    open->second.commit();
    open_.erase(open);
  }

  void finish() {
    const std::scoped_lock lock(binding_.mutex);
    for (auto& [unit, open] : open_) open.commit();
    open_.clear();
    pass_->finish();
    pass_.reset();
  }

  /// Spoils the step.
  void abandon() noexcept {
    const std::scoped_lock lock(binding_.mutex);
    open_.clear();
    pass_.reset();
  }

 private:
  /// Gradients are handed over together up to this many elements, since each call is a launch on a GPU.
  static constexpr std::int64_t added_together = 8 << 20;

  struct Open {
    Gradients gradients;
    std::int64_t awaited;
    std::vector<ParamGradient> held{};
    std::vector<at::Tensor> owners{};
    std::int64_t held_elements = 0;

    /// LibTorch reuses a tensor's memory in the order of the stream, so it may be freed once its kernel is queued.
    void hand_over() {
      gradients.add(held);
      held.clear();
      owners.clear();
      held_elements = 0;
    }

    void commit() {
      hand_over();
      gradients.commit();
    }
  };

  /// Another module's loss has come through this one, as a generator's does through its critic.
  void pass_over(const Parameter& parameter, const at::Tensor& gradient) const {
    if (!gradient.defined()) return;
    binding_.core().refuse_step(true, [&] {
      return parameter.sentence(
          "got a gradient only in another TorchModel's backward(), which trains only its own module. "
          "For a loss that is to train both, call backward() on each, the first with retain_graph");
    });
  }

  [[nodiscard]] std::int64_t expected(UnitId unit) const {
    return std::ranges::count_if(binding_.optimizer->manifest().parameters(unit), [&](ParamId param) {
      return binding_.parameters[param.index()].tensor().requires_grad();
    });
  }

  void add(Open& open, ParamId param, const at::Tensor& dense) const {
    with_type(*binding_.optimizer, param, [&]<class T>(T type) {
      const at::Tensor& typed = open.owners.emplace_back(dense.to(scalar_type(type)));
      open.held.emplace_back(param, std::span(static_cast<const T*>(typed.const_data_ptr()), to_size(typed.numel())));
    });
    open.held_elements += dense.numel();
    if (open.held_elements >= added_together) open.hand_over();
  }

  Binding& binding_;
  std::optional<Pass> pass_;
  std::map<UnitId, Open> open_;
};

class GradientHook final : public torch::autograd::PostAccumulateGradHook {
 public:
  GradientHook(GradientCollector& collector, ParamId param) : collector_(collector), param_(param) {}

  void operator()(const at::Tensor&) override { collector_.collect(param_); }

 private:
  GradientCollector& collector_;
  ParamId param_;
};

}  // namespace zerocore::detail::libtorch
