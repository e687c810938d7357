#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <zerocore/kernels/cuda/reduction_order.hpp>
#include <zerocore/numeric/host_loops.hpp>

namespace zerocore {

/// What an AcceleratorDevice is given to launch: some tasks that do not depend on each other, with the policies'
/// arithmetic compiled in. It owns its arguments, so it can be moved into a stream's queue. Take it as `auto`: the
/// template's parameters are the library's own.
template <class Kernel, bool Measured>
class KernelLaunch {
 public:
  explicit KernelLaunch(std::vector<detail::Task<Kernel>> tasks) : tasks_(std::move(tasks)) {}

  /// The number of tasks.
  [[nodiscard]] std::size_t size() const { return tasks_.size(); }

  /// Runs one task as portable C++ on the calling thread, which must be able to address the device's memory. Tasks may
  /// run in any order, and on several threads at once.
  void run(std::size_t index) const {
    const detail::Task<Kernel>& task = tasks_[index];
    if constexpr (Measured) {
      const detail::GradientStats stats = measure(task);
      if (task.stats != nullptr) *task.stats = stats;
    } else {
      detail::HostLoops::run_portably(task.kernel, task.row);
    }
  }

  // For CudaDevice.
  [[nodiscard]] std::span<const detail::Task<Kernel>> tasks() const { return tasks_; }

 private:
  /// In a GPU's order, which the host also follows for offloaded sums: the placement then changes no bit of the norm.
  static detail::GradientStats measure([[maybe_unused]] const detail::Task<Kernel>& task) {
    namespace gpu = detail::gpu;
    std::vector<detail::GradientStats> parts;
#if !defined(__CUDA_ARCH__)
    using V = detail::HostLanes<detail::Portable, Kernel>;
    [[maybe_unused]] const detail::KernelArithmetic arithmetic;
    const std::int64_t size = task.row.size;
    const std::int64_t each =
        gpu::measured_per_block(size, std::int64_t{gpu::threads_per_block} * gpu::gradients_per_thread);
    std::vector<float> results(detail::to_size(each));
    for (std::int64_t first = 0; first < size; first += each) {
      const std::int64_t count = std::min(each, size - first);
      for (std::int64_t at = 0; at < count; at += V::size)
        task.kernel.template apply<V>(task.row, first + at).store(results.data() + at);
      parts.push_back(gpu::measure_block(results.data(), count));
    }
#endif
    return gpu::reduce_row(parts);
  }

  std::vector<detail::Task<Kernel>> tasks_;
};

}  // namespace zerocore
