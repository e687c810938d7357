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
///
/// A pass is either TorchModel::backward's, or begins at a plain backward pass's first gradient and ends with that.
class GradientCollector : public std::enable_shared_from_this<GradientCollector> {
 public:
  explicit GradientCollector(Binding& binding) : binding_(binding) {}

  void begin() {
    const std::scoped_lock lock(binding_.mutex);
    if (pass_) throw UsageError("TorchModel::backward() was called during another: nest with Tensor::backward()");
    begin_pass();
  }

  /// In a plain backward pass that has come to a loss from TorchModel::scale. Gives the present scale.
  float begin_scaled() {
    const std::scoped_lock lock(binding_.mutex);
    const ActingFor acting(binding_.thread);
    if (RunningPass::current() != nullptr)
      throw UsageError("TorchModel::backward() scales the loss itself, but was given one from scale()");
    const float scale = binding_.optimizer->loss_scale();
    if (pass_) return scale;
    const std::weak_ptr<void> running = follow_backward();
    if (scale != 1) scaled_backward() = running;
    return scale;
  }

  /// Autograd may report a parameter more than once in a pass, never, or with no gradient.
  void collect(ParamId param) {
    const Parameter& parameter = binding_.parameters[param.index()];
    const at::Tensor gradient = std::exchange(parameter.tensor().mutable_grad(), {});
    const std::scoped_lock lock(binding_.mutex);
    const ActingFor acting(binding_.thread);
    if (!pass_ && (RunningPass::current() != nullptr || !scaled_backward().expired()))
      return pass_over(parameter, gradient);
    if (!pass_ && binding_.optimizer->loss_scale() != 1)
      parameter.refuse("got a gradient from a loss that was not scaled: ", binding_.module.advice().unscaled);
    if (!pass_) follow_backward();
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
    const ActingFor acting(binding_.thread);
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
    std::int64_t held_elements = 0;

    /// LibTorch reuses a tensor's memory in the order of the stream, so it may be freed once its kernel is queued.
    void hand_over() {
      gradients.add(held);
      held.clear();
      held_elements = 0;
    }

    void commit() {
      hand_over();
      gradients.commit();
    }
  };

  /// The plain backward pass on this thread that carries some optimizer's loss scale, if there is one.
  static std::weak_ptr<void>& scaled_backward() {
    thread_local std::weak_ptr<void> running;
    return running;
  }

  void begin_pass() {
    if (binding_.core().is_prepared()) {
      throw UsageError(
          "a backward pass began after the gradient's norm was taken, as by prepare_step() or clipping, "
          "which completes the gradient: do that only after a step's last backward pass");
    }
    Pass pass = binding_.optimizer->begin_pass();  // so that a refusal spoils the step
    binding_.require_stream();
    for (Parameter& parameter : binding_.parameters) parameter.require_fit_to_train();
    pass_ = std::move(pass);
  }

  std::weak_ptr<void> follow_backward() {
    begin_pass();
    return at_end_of_backward([collector = weak_from_this()](bool succeeded) {
      const auto alive = collector.lock();
      if (alive) succeeded ? alive->binding_.in_backward([&] { alive->finish(); }) : alive->abandon();
    });
  }

  /// Another module's loss has come through this one, as a generator's does through its critic.
  void pass_over(const Parameter& parameter, const at::Tensor& gradient) const {
    if (!gradient.defined()) return;
    binding_.core().refuse_step(true, [&] {
      return parameter.sentence(
          "got a gradient only in another TorchModel's backward(), or under another optimizer's loss scale, which "
          "trains only that module. "
          "For a loss that is to train both, run a backward pass for each, the first with retain_graph");
    });
  }

  [[nodiscard]] std::int64_t expected(UnitId unit) const {
    return std::ranges::count_if(binding_.optimizer->manifest().parameters(unit), [&](ParamId param) {
      return binding_.parameters[param.index()].tensor().requires_grad();
    });
  }

  void add(Open& open, ParamId param, const at::Tensor& dense) const {
    if (dense.numel() >= added_together) open.hand_over();  // by itself, it may need no copy
    with_type(*binding_.optimizer, param, [&]<class T>(T type) {
      const auto typed = std::make_shared<at::Tensor>(dense.to(scalar_type(type)));
      open.held.emplace_back(param, std::span(static_cast<T*>(typed->data_ptr()), to_size(typed->numel())), typed);
    });
    open.held_elements += dense.numel();
    if (open.held_elements >= added_together) open.hand_over();
  }

  Binding& binding_;
  std::optional<Pass> pass_;
  std::map<UnitId, Open> open_;
};

}  // namespace zerocore::detail::libtorch
