#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/autograd/engine.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include <zerocore/engine/ranks/peers.hpp>
#include <zerocore/model/adapter_hooks.hpp>
#include <zerocore/optimizer_base.hpp>
#include <zerocore/torch/parameter.hpp>

namespace zerocore::detail::libtorch {

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// Calls `use` with a value of the type that a parameter's views have.
template <class Use>
auto with_type(const OptimizerBase& optimizer, ParamId param, const Use& use) {
  return optimizer.has_type<bf16>(param) ? use(bf16{}) : optimizer.has_type<f16>(param) ? use(f16{}) : use(float{});
}

inline at::ScalarType scalar_type(bf16) { return at::kBFloat16; }
inline at::ScalarType scalar_type(f16) { return at::kHalf; }
inline at::ScalarType scalar_type(float) { return at::kFloat; }

/// Marks the work of one TorchModel::backward. LibTorch carries it to the threads that autograd uses.
struct RunningPass : c10::DebugInfoBase {
  static c10::DebugInfoKind kind() { return c10::DebugInfoKind::PRODUCER_INFO; }
  static const RunningPass* current() {
    return dynamic_cast<const RunningPass*>(c10::ThreadLocalDebugInfo::get(kind()));
  }
};

/// Calls `ended(true)` at the end of the backward pass that is running. After a failure autograd calls nothing, but
/// destroys its callbacks, and that calls `ended(false)`. The result lasts until then.
inline std::weak_ptr<void> at_end_of_backward(std::function<void(bool)> ended) {
  struct End {
    std::function<void(bool)> pending;
    ~End() {
      if (pending) pending(false);
    }
  };
  const auto end = std::make_shared<End>();
  torch::autograd::Engine::get_default_engine().queue_callback([end] {
    end->pending(true);
    end->pending = nullptr;
  });
  end->pending = std::move(ended);
  return end;
}

/// What the parts of the adapter share, for as long as a module is attached to an optimizer.
struct Binding {
  OptimizerRef optimizer;
  Frontend& module;
  c10::Stream stream;                 ///< The one that the optimizer orders its work with.
  std::vector<Parameter> parameters;  ///< By ParamId.
  /// Autograd runs hooks on a thread for each device, and does not wait for all of them before it reports a failure.
  std::mutex mutex{};
  /// The thread that last ran the module. Autograd's own threads act for it.
  std::atomic<ThreadId> thread = this_thread_id();

  [[nodiscard]] Core& core() const { return core_of(*optimizer); }

  /// For the adapter's own work in a backward pass.
  template <class Work>
  void in_backward(const Work& work) const {
    try {
      work();
    } catch (...) {
      module.rethrow_in_backward();
    }
  }

  void require_stream() const {
    if (const c10::Stream current = current_stream(stream.device()); current != stream) {
      fail<UsageError>("LibTorch is on ", current, ", but the optimizer follows ", stream,
                       ": train on one stream, and make the device with TorchModel::device() while it is current");
    }
  }
};

}  // namespace zerocore::detail::libtorch
