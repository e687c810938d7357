#pragma once

#include <torch/nn/module.h>

#include <concepts>
#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>

#include <zerocore/torch/block_calls.hpp>

namespace zerocore {
namespace detail::libtorch {

template <class Value, class Visit>
void for_each_tensor(const Value& value, const Visit& visit) {
  if constexpr (std::derived_from<Value, at::Tensor>) {
    visit(value);
  } else if constexpr (requires { std::tuple_size<Value>::value; }) {
    std::apply([&](const auto&... parts) { (for_each_tensor(parts, visit), ...); }, value);
  } else if constexpr (requires { value.begin(); }) {
    for (const auto& part : value) for_each_tensor(part, visit);
  } else if constexpr (requires { value.has_value(); }) {
    if (value.has_value()) for_each_tensor(*value, visit);
  } else {
    static_assert(std::is_arithmetic_v<Value>,
                  "A TorchBlock returns tensors or numbers, alone or in tuples, containers and optionals.");
  }
}

/// While it lives, a block's weights are gathered, and the nodes that this thread makes are the block's.
class BlockCall {
 public:
  BlockCall(std::shared_ptr<BlockCalls> calls, UnitId unit)
      : calls_(std::move(calls)), weights_(calls_->gather(unit)), scope_(calls_->nodes(), {unit}) {}

  void returns(const at::Tensor& result) const { calls_->watch(weights_.unit(), scope_.units(), result); }

 private:
  std::shared_ptr<BlockCalls> calls_;
  Weights weights_;
  NodeUnits::Scope scope_;
};

/// What TorchModel looks for among a module's descendants.
class Block {
 public:
  /// Calls `compute` with this block's weights gathered. They are gathered again whenever a backward pass comes to
  /// something that it has computed.
  template <std::invocable Compute>
  auto with_weights(const Compute& compute) const {
    const std::unique_ptr<BlockCall> call = begin_call(*this);
    if (!call) return compute();
    if constexpr (std::is_void_v<std::invoke_result_t<Compute>>) {
      compute();
    } else {
      auto result = compute();
      for_each_tensor(result, [&](const at::Tensor& tensor) { call->returns(tensor); });
      return result;
    }
  }

  /// Null if the weights are always there.
  friend std::unique_ptr<BlockCall> begin_call(const Block& block) {
    std::shared_ptr<BlockCalls> calls = block.calls_.lock();
    return calls ? std::make_unique<BlockCall>(std::move(calls), block.unit_) : nullptr;
  }

  friend bool gathers_at_each_call(const Block& block) { return !block.calls_.expired(); }

  friend void connect(Block& block, const std::shared_ptr<BlockCalls>& calls, UnitId unit) {
    block.calls_ = calls;
    block.unit_ = unit;
  }

 private:
  std::weak_ptr<BlockCalls> calls_;
  UnitId unit_;
};

/// Repeats a module's own signature, because torch::nn::Sequential cannot take a template.
template <class Module, class Signature>
class Forwarding;

template <class Module, class Result, class Owner, class... Arguments, bool Nothrow>
class Forwarding<Module, Result (Owner::*)(Arguments...) noexcept(Nothrow)> : public Module, public Block {
 public:
  using Module::Module;

  Result forward(Arguments... arguments) {
    return with_weights([&] { return Module::forward(std::forward<Arguments>(arguments)...); });
  }
};

template <class Module, class Result, class Owner, class... Arguments, bool Nothrow>
class Forwarding<Module, Result (Owner::*)(Arguments...) const noexcept(Nothrow)>
    : public Forwarding<Module, Result (Owner::*)(Arguments...)> {
 public:
  using Forwarding<Module, Result (Owner::*)(Arguments...)>::Forwarding;
};

/// For a module that has several forward functions, or a template.
template <class Module>
class Forwarding<Module, void> : public Module, public Block {
 public:
  using Module::Module;

  template <class... Arguments>
  auto forward(Arguments&&... arguments) {
    return with_weights([&] { return Module::forward(std::forward<Arguments>(arguments)...); });
  }
};

template <class Module>
auto forward_signature(int) -> decltype(&Module::forward);
template <class Module>
void forward_signature(...);

}  // namespace detail::libtorch

/// A module whose weights, at stage 3, are whole only while it computes. Use it in place of `Module`: it has the same
/// constructors and parameter names, and its `forward` gathers first. `with_weights(compute)` does so for any other use
/// of its weights. Below stage 3, and with no optimizer, it changes nothing.
template <std::derived_from<torch::nn::Module> Module>
class TorchBlock
    : public detail::libtorch::Forwarding<Module, decltype(detail::libtorch::forward_signature<Module>(0))> {
 public:
  using detail::libtorch::Forwarding<Module, decltype(detail::libtorch::forward_signature<Module>(0))>::Forwarding;
};

}  // namespace zerocore
