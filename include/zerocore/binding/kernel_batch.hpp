#pragma once

#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include <zerocore/device/compute_device.hpp>
#include <zerocore/kernels/kernel_launch.hpp>

namespace zerocore::detail {

/// Where a kernel is to run.
struct Launch {
  StreamRole stream;
  HostLoops& loops;
};

/// Runs kernels of one type that do not depend on each other. The host runs each as it is added. A GPU pays for every
/// launch, so it runs them all at `finish`. `Gpu` is an AcceleratorDevice, or void for the host.
template <class Gpu, class Kernel, bool Measured>
class KernelBatch {
 public:
  KernelBatch(Gpu* gpu, Launch launch) : gpu_(gpu), launch_(launch) {}

  /// `stats` has an entry for each row, unless it is null.
  void add(const Kernel& kernel, std::span<const typename Kernel::Row> rows, GradientStats* stats = nullptr) {
    if constexpr (!std::is_void_v<Gpu>) {
      for (const auto& row : rows) tasks_.push_back({kernel, row, stats == nullptr ? nullptr : stats++});
    } else if constexpr (Measured) {
      launch_.loops.measure(kernel, rows, stats);
    } else {
      launch_.loops.run(kernel, rows);
    }
  }

  [[nodiscard]] std::span<const Task<Kernel>> tasks() const requires(!std::is_void_v<Gpu>) { return tasks_; }

  void finish() {
    if constexpr (!std::is_void_v<Gpu>) {
      using Kernels = KernelLaunch<Kernel, Measured>;
      constexpr bool launches = requires(Kernels kernels) { gpu_->launch(launch_.stream, std::move(kernels)); };
      static_assert(launches, "An AcceleratorDevice needs a public `void launch(StreamRole, auto kernels)`.");
      if constexpr (launches) {
        if (!tasks_.empty()) gpu_->launch(launch_.stream, Kernels(std::move(tasks_)));
      }
    }
  }

 private:
  Gpu* gpu_;
  Launch launch_;
  std::conditional_t<std::is_void_v<Gpu>, int, std::vector<Task<Kernel>>> tasks_{};
};

/// One kernel, on rows of one set of arrays.
template <bool Measured, class Gpu, class Kernel>
void run_kernel(Gpu* gpu, Launch launch, const Kernel& kernel, std::span<const typename Kernel::Row> rows,
                GradientStats* stats = nullptr) {
  KernelBatch<Gpu, Kernel, Measured> batch(gpu, launch);
  batch.add(kernel, rows, stats);
  batch.finish();
}

}  // namespace zerocore::detail
