#pragma once

#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include <zerocore/torch/binding.hpp>

namespace zerocore::detail::libtorch {

/// Gathers a block's weights for each of its calls, and again for that call's part of a backward pass.
///
/// That part begins when autograd reaches one of the call's results. Nothing marks its end: the inputs may need no
/// gradient, and a frozen weight is read after the last gradient. But autograd runs later nodes first, so on reaching
/// one call it is done with all that began after that one ended.
class BlockCalls : public std::enable_shared_from_this<BlockCalls> {
 public:
  struct Call {
    UnitId unit;
    std::int64_t began, ended;
  };

  explicit BlockCalls(Binding& binding) : binding_(binding) {}

  [[nodiscard]] Weights gather(UnitId unit) const {
    binding_.require_stream();
    return binding_.optimizer->gather(unit);
  }

  [[nodiscard]] std::int64_t tick() { return ++clock_; }

  void watch(const Call& call, const at::Tensor& result) {
    if (!result.defined()) return;
    if (result.grad_fn()) result.grad_fn()->add_tensor_pre_hook(std::make_unique<Hook>(weak_from_this(), call));
    // A view that is later changed in place loses its own node, and its gradient goes straight to its base's.
    if (result.is_view()) watch(call, at::Tensor(result._base()));
  }

  /// For after a failure, when autograd runs no callback.
  void release_all() noexcept {
    const std::scoped_lock lock(binding_.mutex);
    held_.clear();
  }

 private:
  struct Held {
    int task;  ///< Recomputation runs a backward pass inside another, whose calls it must leave alone.
    std::int64_t began;
    Weights weights;
  };

  /// A graph may outlive the optimizer.
  class Hook final : public torch::autograd::FunctionPreHook {
   public:
    Hook(std::weak_ptr<BlockCalls> calls, const Call& call) : calls_(std::move(calls)), call_(call) {}

    std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& gradients) override {
      if (const auto calls = calls_.lock()) calls->reach(call_);
      return gradients;
    }

   private:
    std::weak_ptr<BlockCalls> calls_;
    Call call_;
  };

  void reach(const Call& call) {
    const std::scoped_lock lock(binding_.mutex);
    const int task = torch::autograd::get_current_graph_task_id();
    if (std::ranges::any_of(held_, [&](const Held& held) { return held.task == task && held.began == call.began; })) {
      return;
    }
    if (std::ranges::count(held_, task, &Held::task) == 0) {
      torch::autograd::Engine::get_default_engine().queue_callback([this, task] { release(task); });
    }
    std::erase_if(held_, [&](const Held& held) { return held.task == task && held.began > call.ended; });
    held_.push_back({task, call.began, gather(call.unit)});
  }

  void release(int task) {
    const std::scoped_lock lock(binding_.mutex);
    std::erase_if(held_, [&](const Held& held) { return held.task == task; });
  }

  Binding& binding_;
  std::int64_t clock_ = 0;
  std::vector<Held> held_;
};

}  // namespace zerocore::detail::libtorch
