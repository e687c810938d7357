#pragma once

#include <torch/types.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include <zerocore/errors.hpp>
#include <zerocore/torch/frontend.hpp>
#include <zerocore/torch/gradient_watch.hpp>
#include <zerocore/torch/weight_memory.hpp>

namespace zerocore::detail::libtorch {

/// One tensor of a module, while an optimizer owns its memory.
class Parameter {
 public:
  Parameter(std::string name, at::Tensor tensor, bool copy_on_write, const Advice& advice)
      : name_(std::move(name)),
        advice_(&advice),
        tensor_(std::move(tensor)),
        own_type_(tensor_.scalar_type()),
        trainable_(tensor_.requires_grad()),
        copy_on_write_(copy_on_write) {}

  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }
  [[nodiscard]] bool is_bound() const { return memory_.has_value(); }
  [[nodiscard]] WeightMemory& memory() { return *memory_; }

  /// Frees the tensor's own values. `take` is to hear of its gradients, and `watch` of others who reach for them.
  void bind(at::ScalarType type, std::function<void()> take, GradientWatch::Hooks watch) {
    const OrdinaryMode ordinary;
    tensor_.mutable_grad().reset();
    memory_.emplace(at::empty(tensor_.sizes(), tensor_.options().dtype(type)), copy_on_write_);
    tensor_.set_data(memory_->tensor());
    // A counter of its own, since parameters that were cut from one tensor share theirs.
    const auto version = static_cast<std::uint32_t>(tensor_._version() + 1);
    torch::autograd::impl::set_version_counter(tensor_, c10::VariableVersion(version));
    if (trainable_) {
      GradientWatch::set(tensor_, std::move(watch));
      GradientHook::install(tensor_, std::move(take));
    }
    leave(false);
  }

  void leave(bool keep_address) { memory_->leave(sentence("is not gathered: ", advice_->not_gathered), keep_address); }

  void leave_to_other_ranks() { memory_->leave(sentence("lives on other ranks, which are its owners"), false); }

  /// Makes autograd refuse the graphs that were built so far. It cannot see a change made through a pointer.
  void outdate_graphs() { torch::autograd::impl::bump_version(tensor_); }

  /// Whether the tensor has stopped being a plain view of its memory.
  [[nodiscard]] bool is_displaced() const {
    const at::Tensor& home = memory_->tensor();
    return !memory_->holds(tensor_) || tensor_.sizes() != home.sizes() || !tensor_.is_contiguous() ||
           tensor_.storage_offset() != 0 || tensor_.dtype() != home.dtype();
  }

  /// Undoes that, and says why it had to.
  [[nodiscard]] std::string put_back() {
    const OrdinaryMode ordinary;
    tensor_.set_data(memory_->tensor());
    return sentence("was given other memory or another shape, ", advice_->displaced) +
           ", and that was undone. Do it before building the optimizer, or use copy_() or the optimizer's write()";
  }

  /// Before a backward pass.
  void require_fit_to_train() {
    if (is_displaced()) throw UsageError(put_back());
    if (tensor_.requires_grad() && !trainable_) {
      refuse("did not require a gradient when the optimizer was built. Use freeze() for one that is to train later");
    }
  }

  /// Gives the tensor a copy of these values to own, in the type that it came with.
  void unbind(const at::Tensor& values) {
    const OrdinaryMode ordinary;
    if (!is_displaced())
      tensor_.set_data(
          at::empty(tensor_.sizes(), tensor_.options().dtype(own_type_)).copy_(values.detach().view(tensor_.sizes())));
    abandon();
  }

  /// Ends the binding, and leaves whatever still refers to its storage with no values.
  void abandon() {
    memory_->end(sentence("went with its optimizer: ", advice_->lost_with_optimizer));
    if (trainable_) {
      GradientWatch::set(tensor_, {});
      GradientHook::remove(tensor_);
    }
    memory_.reset();
  }

  [[nodiscard]] std::string sentence(const char* cause, const char* rest = "") const {
    return "parameter " + in_quotes(name_) + " " + cause + rest;
  }
  [[noreturn]] void refuse(const char* cause, const char* rest = "") const { throw UsageError(sentence(cause, rest)); }

 private:
  std::string name_;
  const Advice* advice_;
  at::Tensor tensor_;
  at::ScalarType own_type_;
  bool trainable_;
  bool copy_on_write_;
  std::optional<WeightMemory> memory_;
};

}  // namespace zerocore::detail::libtorch
