#pragma once

#include <torch/types.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include <zerocore/errors.hpp>
#include <zerocore/torch/storage_access.hpp>

namespace zerocore::detail::libtorch {

/// One tensor of a module, while an optimizer owns its memory.
///
/// It gets a storage of its own once, and from then on only that storage's pointer changes. The views that autograd
/// saved in the forward pass share the storage, so they follow the weights to wherever they are gathered next.
class Parameter {
 public:
  Parameter(std::string name, at::Tensor tensor)
      : name_(std::move(name)),
        tensor_(std::move(tensor)),
        own_type_(tensor_.scalar_type()),
        trainable_(tensor_.requires_grad()) {}

  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }
  [[nodiscard]] bool is_bound() const { return static_cast<bool>(storage_); }
  [[nodiscard]] bool is_present() const { return present_; }

  /// Frees the tensor's own values. `hook` is to hear of its gradients.
  void bind(at::ScalarType type, std::unique_ptr<torch::autograd::PostAccumulateGradHook> hook) {
    tensor_.mutable_grad().reset();
    tensor_.set_data(at::empty(tensor_.sizes(), tensor_.options().dtype(type)));
    storage_ = tensor_.storage();
    storage_.unsafeGetStorageImpl()->set_resizable(false);
    // A counter of its own, since parameters that were cut from one tensor share theirs.
    version_ = tensor_._version() + 1;
    torch::autograd::impl::set_version_counter(tensor_, c10::VariableVersion(static_cast<std::uint32_t>(version_)));
    if (trainable_) torch::autograd::impl::set_post_acc_grad_hooks(tensor_, std::move(hook));
    leave();
  }

  void arrive(const void* weights) {
    allow_access(*storage_.unsafeGetStorageImpl(), const_cast<void*>(weights));
    present_ = true;
  }

  void leave() { forbid("is not gathered: use it only inside the forward() or with_weights() of its TorchBlock"); }

  /// Makes autograd refuse the graphs that were built so far. It cannot see a change made through a pointer.
  void outdate_graphs() {
    torch::autograd::impl::bump_version(tensor_);
    ++version_;
  }

  /// Catches what would leave the module and the optimizer with different weights.
  void require_untouched() {
    if (!tensor_.storage().is_alias_of(storage_)) {
      refuse("was given other memory, as by to(), set_data() or torch::load(). Do that before building the optimizer");
    }
    if (std::exchange(version_, tensor_._version()) != tensor_._version()) {
      refuse("was changed in place, which its master does not see. Set it with the optimizer's write()");
    }
    if (tensor_.requires_grad() && !trainable_) {
      refuse("did not require a gradient when the optimizer was built. Use freeze() for one that is to train later");
    }
  }

  /// Gives the tensor a copy of these values to own, in the type that it came with.
  void unbind(const at::Tensor& values) {
    const at::Tensor copy = at::empty(tensor_.sizes(), tensor_.options().dtype(own_type_));
    copy.view(-1).copy_(values.detach().view(-1));
    if (tensor_.storage().is_alias_of(storage_)) tensor_.set_data(copy);
    abandon();
  }

  /// Ends the binding, and leaves whatever still refers to its storage with no values.
  void abandon() {
    forbid("went with its optimizer: at stage 3, call TorchModel::restore_module() on all ranks before that ends");
    if (trainable_) torch::autograd::impl::set_post_acc_grad_hooks(tensor_, nullptr);
    storage_ = {};
  }

  [[noreturn]] void refuse(const char* cause) const { throw UsageError(sentence(cause)); }

 private:
  [[nodiscard]] std::string sentence(const char* cause) const { return "parameter " + in_quotes(name_) + " " + cause; }

  void forbid(const char* cause) {
    forbid_access(*storage_.unsafeGetStorageImpl(), sentence(cause));
    present_ = false;
  }

  std::string name_;
  at::Tensor tensor_;
  at::ScalarType own_type_;
  bool trainable_;
  c10::Storage storage_;
  std::int64_t version_ = 0;
  bool present_ = false;
};

}  // namespace zerocore::detail::libtorch
