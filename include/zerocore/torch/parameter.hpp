#pragma once

#include <torch/types.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include <zerocore/errors.hpp>
#include <zerocore/torch/gradient_watch.hpp>
#include <zerocore/torch/weight_memory.hpp>

namespace zerocore::detail::libtorch {

/// One tensor of a module, while an optimizer owns its memory.
class Parameter {
 public:
  Parameter(std::string name, at::Tensor tensor, bool copy_on_write)
      : name_(std::move(name)),
        tensor_(std::move(tensor)),
        own_type_(tensor_.scalar_type()),
        trainable_(tensor_.requires_grad()),
        copy_on_write_(copy_on_write) {}

  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }
  [[nodiscard]] bool is_bound() const { return memory_.has_value(); }
  [[nodiscard]] WeightMemory& memory() { return *memory_; }

  /// Frees the tensor's own values. `hook` is to hear of its gradients, and `on_touch` of others who reach for them.
  void bind(at::ScalarType type, std::unique_ptr<torch::autograd::PostAccumulateGradHook> hook,
            std::function<void()> on_touch) {
    const OrdinaryMode ordinary;
    tensor_.mutable_grad().reset();
    memory_.emplace(at::empty(tensor_.sizes(), tensor_.options().dtype(type)), copy_on_write_);
    tensor_.set_data(memory_->tensor());
    // A counter of its own, since parameters that were cut from one tensor share theirs.
    const auto version = static_cast<std::uint32_t>(tensor_._version() + 1);
    torch::autograd::impl::set_version_counter(tensor_, c10::VariableVersion(version));
    if (trainable_) {
      GradientWatch::set(tensor_, std::move(on_touch));
      torch::autograd::impl::set_post_acc_grad_hooks(tensor_, std::move(hook));
    }
    leave(false);
  }

  void leave(bool keep_address) {
    memory_->leave(
        sentence(
            "is not gathered: use it, and views of it, only inside the forward() or with_weights() of its TorchBlock"),
        keep_address);
  }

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
    return sentence(
        "was given other memory or another shape, as by to(), set_data() or torch::load(), and that was undone. "
        "Do it before building the optimizer, or use copy_() or the optimizer's write()");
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
    forbid_access(
        *memory_->tensor().storage().unsafeGetStorageImpl(),
        sentence(
            "went with its optimizer: at stage 3, call TorchModel::restore_module() on all ranks before that ends"));
    if (trainable_) {
      GradientWatch::set(tensor_, {});
      torch::autograd::impl::set_post_acc_grad_hooks(tensor_, nullptr);
    }
    memory_.reset();
  }

  [[nodiscard]] std::string sentence(const char* cause) const { return "parameter " + in_quotes(name_) + " " + cause; }
  [[noreturn]] void refuse(const char* cause) const { throw UsageError(sentence(cause)); }

 private:
  std::string name_;
  at::Tensor tensor_;
  at::ScalarType own_type_;
  bool trainable_;
  bool copy_on_write_;
  std::optional<WeightMemory> memory_;
};

}  // namespace zerocore::detail::libtorch
