#pragma once

#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <functional>
#include <memory>
#include <utility>

namespace zerocore::detail::libtorch {

/// A leaf's autograd state, which tells when its gradient is reached for outside a backward pass. That is all that
/// `zero_grad()` does to a tensor whose `grad()` is undefined. It can also show something else there.
class GradientWatch final : public torch::autograd::AutogradMeta {
 public:
  using AutogradMeta::AutogradMeta;

  struct Hooks {
    std::function<void()> on_touch;
    std::function<const at::Tensor*()> shown;  ///< See Frontend::shown_gradient.
  };

  /// Empty hooks end the watch. The tensor requires a gradient, or has been watched before.
  static void set(const at::Tensor& tensor, Hooks hooks) {
    AutogradMeta& old = *torch::autograd::impl::get_autograd_meta(tensor);
    if (auto* watch = dynamic_cast<GradientWatch*>(&old)) {
      watch->watching_ = std::move(hooks);
      return;
    }
    auto watch = std::make_unique<GradientWatch>(tensor.unsafeGetTensorImpl(), old.requires_grad());
    watch->name_ = std::move(old.name_);
    watch->hooks_ = std::move(old.hooks_);
    watch->cpp_hooks_list_ = std::move(old.cpp_hooks_list_);
    watch->post_acc_grad_hooks_ = std::move(old.post_acc_grad_hooks_);
    watch->grad_accumulator_ = old.grad_accumulator_;
    watch->watching_ = std::move(hooks);
    tensor.unsafeGetTensorImpl()->set_autograd_meta(std::move(watch));
  }

  at::Tensor& mutable_grad() override {
    if (is_watching()) watching_.on_touch();
    return grad_;
  }

  [[nodiscard]] const at::Tensor& grad() const override {
    const at::Tensor* const shown = is_watching() && !grad_.defined() ? watching_.shown() : nullptr;
    return shown != nullptr ? *shown : grad_;
  }

 private:
  [[nodiscard]] bool is_watching() const {
    return watching_.on_touch && torch::autograd::get_current_graph_task_id() == -1;
  }

  Hooks watching_;
};

/// Calls the hook that a tensor had before, which still finds the gradient in `grad()`, and then takes the gradient.
class GradientHook final : public torch::autograd::PostAccumulateGradHook {
 public:
  static void install(const at::Tensor& tensor, std::function<void()> take) {
    auto& slot = torch::autograd::impl::post_acc_grad_hooks(tensor);
    slot = std::make_unique<GradientHook>(std::move(slot), std::move(take));
  }

  static GradientHook* of(const at::Tensor& tensor) {
    return dynamic_cast<GradientHook*>(torch::autograd::impl::post_acc_grad_hooks(tensor).get());
  }

  static void remove(const at::Tensor& tensor) {
    if (GradientHook* hook = of(tensor))
      torch::autograd::impl::set_post_acc_grad_hooks(tensor, std::move(hook->earlier_));
  }

  GradientHook(std::unique_ptr<PostAccumulateGradHook> earlier, std::function<void()> take)
      : earlier_(std::move(earlier)), take_(std::move(take)) {}

  void operator()(const at::Tensor& tensor) override {
    if (earlier_) (*earlier_)(tensor);
    take_();
  }

 private:
  std::unique_ptr<PostAccumulateGradHook> earlier_;
  std::function<void()> take_;
};

}  // namespace zerocore::detail::libtorch
