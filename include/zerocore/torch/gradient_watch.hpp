#pragma once

#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <functional>
#include <memory>
#include <utility>

namespace zerocore::detail::libtorch {

/// A leaf's autograd state, which tells when its gradient is reached for outside a backward pass. That is all that
/// `zero_grad()` does to a tensor whose `grad()` is undefined.
class GradientWatch final : public torch::autograd::AutogradMeta {
 public:
  using AutogradMeta::AutogradMeta;

  /// An empty `on_touch` ends the watch. The tensor requires a gradient, or has been watched before.
  static void set(const at::Tensor& tensor, std::function<void()> on_touch) {
    AutogradMeta& old = *torch::autograd::impl::get_autograd_meta(tensor);
    if (auto* watch = dynamic_cast<GradientWatch*>(&old)) {
      watch->on_touch_ = std::move(on_touch);
      return;
    }
    auto watch = std::make_unique<GradientWatch>(tensor.unsafeGetTensorImpl(), old.requires_grad());
    watch->name_ = std::move(old.name_);
    watch->hooks_ = std::move(old.hooks_);
    watch->cpp_hooks_list_ = std::move(old.cpp_hooks_list_);
    watch->grad_accumulator_ = old.grad_accumulator_;
    watch->on_touch_ = std::move(on_touch);
    tensor.unsafeGetTensorImpl()->set_autograd_meta(std::move(watch));
  }

  at::Tensor& mutable_grad() override {
    if (on_touch_ && torch::autograd::get_current_graph_task_id() == -1) on_touch_();
    return grad_;
  }

 private:
  std::function<void()> on_touch_;
};

}  // namespace zerocore::detail::libtorch
