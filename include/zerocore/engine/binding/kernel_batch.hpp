#pragma once

#include <span>
#include <vector>

#include <zerocore/engine/memory/queues.hpp>

namespace zerocore::detail {

/// Runs kernels of one type that do not depend on each other. The host runs each as it is added. A GPU pays for every
/// launch, so it runs them all at `finish`.
template <class Device, class Kernel, bool Measured>
class KernelBatch {
 public:
  KernelBatch(Device& device, Launch launch) : device_(device), launch_(launch) {}

  /// `stats` has an entry for each row, unless it is null.
  void add(const Kernel& kernel, std::span<const typename Kernel::Row> rows, GradientStats* stats = nullptr) {
    // Gradients are only ever summed where the model computes, so with a GPU the host needs no code for that.
    if constexpr (!Accelerator<Device> && Measured) {
      launch_.loops.measure(kernel, rows, stats);
    } else {
      if constexpr (!Measured) {
        if (launch_.queue == Queue::host) return launch_.loops.run(kernel, rows);
      }
      if constexpr (Accelerator<Device>) {
        for (const auto& row : rows) tasks_.push_back({kernel, row, stats == nullptr ? nullptr : stats++});
      }
    }
  }

  void finish() {
    if constexpr (Accelerator<Device>) {
      if (!tasks_.empty()) device_.template run<Measured>(launch_.queue, std::span<const Task<Kernel>>(tasks_));
    }
  }

 private:
  Device& device_;
  Launch launch_;
  std::vector<Task<Kernel>> tasks_;
};

}  // namespace zerocore::detail
