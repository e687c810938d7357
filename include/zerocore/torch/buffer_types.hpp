#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include <zerocore/torch/buffers.hpp>

namespace zerocore::detail::libtorch {

/// Names the buffer behind LibTorch's error about mixed types.
///
/// A buffer keeps its type when the weights become 16-bit, since many need their precision. If a float buffer then
/// widens the activations, the next layer fails, in the user's own code. So for as long as a watch lives, the
/// operations of the thread that began it pass through `intercept`.
class BufferTypeWatch {
 public:
  /// Null if the module has no buffer that could cause it.
  static std::shared_ptr<BufferTypeWatch> begin(const Buffers& buffers) {
    auto watch = std::make_shared<BufferTypeWatch>();
    for (const auto& buffer : buffers) {
      if (is_wide(buffer.value())) watch->names_[buffer.value().unsafeGetTensorImpl()] = buffer.key();
    }
    if (watch->names_.empty()) return nullptr;
    static const bool registered = register_interception();
    if (!registered) return nullptr;
    watches().push_back(watch);
    c10::impl::tls_set_dispatch_key_included(key, true);
    return watch;
  }

 private:
  /// LibTorch keeps this key for modes of other libraries, above autograd, and has no use for it itself.
  static constexpr c10::DispatchKey key = c10::DispatchKey::DeferredInit;
  /// For a module that is only evaluated, so that no backward pass ends its watch.
  static constexpr std::int64_t most_operations = 100'000;

  static bool is_wide(const at::Tensor& tensor) { return tensor.is_floating_point() && tensor.element_size() > 2; }

  static std::vector<std::weak_ptr<BufferTypeWatch>>& watches() {
    thread_local std::vector<std::weak_ptr<BufferTypeWatch>> all;
    return all;
  }

  /// False if another library has taken the key.
  static bool register_interception() {
    if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(key)) return false;
    static auto* const library = new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
    return true;
  }

  static void intercept(const c10::OperatorHandle& operation, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    std::erase_if(watches(), [](const std::weak_ptr<BufferTypeWatch>& weak) {
      const auto watch = weak.lock();
      return !watch || ++watch->operations_ > most_operations;
    });
    if (watches().empty()) c10::impl::tls_set_dispatch_key_included(key, false);

    bool wide = false;
    bool narrow = false;
    for (const c10::IValue& argument : torch::jit::last(*stack, operation.schema().arguments().size())) {
      if (!argument.isTensor() || !argument.toTensor().defined() || !argument.toTensor().is_floating_point()) continue;
      (is_wide(argument.toTensor()) ? wide : narrow) = true;
      for_each_watch([&](BufferTypeWatch& watch) { watch.note_use(argument.toTensor()); });
    }
    try {
      const c10::impl::ExcludeDispatchKeyGuard outermost_only(key);
      operation.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), stack);
    } catch (const c10::Error& error) {
      if (wide && narrow) for_each_watch([&](const BufferTypeWatch& watch) { watch.blame(error.msg()); });
      throw;
    }
  }

  template <class Visit>
  static void for_each_watch(const Visit& visit) {
    for (const std::weak_ptr<BufferTypeWatch>& weak : watches()) {
      if (const auto watch = weak.lock()) visit(*watch);
    }
  }

  void note_use(const at::Tensor& tensor) {
    if (const auto found = names_.find(tensor.unsafeGetTensorImpl()); found != names_.end() && is_wide(tensor)) {
      last_used_ = found->second;
    }
  }

  void blame(const std::string& message) const {
    if (last_used_.empty() || message.find("type") == std::string::npos) return;
    fail<UsageError>(
        message, ". The likely cause is the buffer ", in_quotes(last_used_),
        ", which kept its type when the weights became 16-bit. Cast it where it is used, as in buffer.to(x.dtype()), "
        "or name the parameters that it meets in TorchOptions::keep_fp32");
  }

  std::unordered_map<const c10::TensorImpl*, std::string> names_;
  std::string last_used_;
  std::int64_t operations_ = 0;
};

}  // namespace zerocore::detail::libtorch
