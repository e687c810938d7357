#pragma once

#include <concepts>
#include <cstdint>

#include <zerocore/layout/memory_usage.hpp>

namespace zerocore {

/// Where the model computes, and the source of all the optimizer's large buffers. `allocate` returns 256-byte aligned
/// memory, or null when there is none. A device that shares the host's memory is asked for Memory::host only.
template <class D>
concept ComputeDevice = requires(D& device, Memory memory, void* pointer, std::int64_t bytes) {
  { device.allocate(memory, bytes) } -> std::same_as<void*>;
  device.deallocate(memory, pointer, bytes);
};

/// Stands for a GPU in `plan`, which then needs no CUDA Toolkit. No optimizer can be built on it.
struct PlannedGpu {
  static void* allocate(Memory, std::int64_t) { return nullptr; }
  static void deallocate(Memory, void*, std::int64_t) {}
};

namespace detail {

/// Where work runs. An accelerator runs each of its four queues in order, and later; `host` is here and now.
enum class Queue { compute, upload, download, network, host };

/// A point in one queue's work. Later marks are larger, and 0 is none.
using Mark = std::uint64_t;

/// A device with a memory of its own. It also has `run<Measured>(queue, tasks)`, for a span of Task that is valid only
/// during the call. A task's `stats` is in memory that the device gave for the host.
template <class D>
concept Accelerator = ComputeDevice<D> && requires(D& device, Queue queue, Mark mark, void* to, std::int64_t bytes) {
  { device.open() } -> std::same_as<DeviceQueue>;  // before all else, on the optimizer's own copy; gives `network`
  device.copy(queue, to, to, bytes);
  device.zero(queue, to, bytes);
  { device.mark(queue) } -> std::same_as<Mark>;
  device.wait(queue, queue, mark);  // the first queue's later work waits for the second's mark
  device.follow_caller();           // at each call from outside, in case each thread has a `compute` of its own
  { device.reached(queue, mark) } -> std::same_as<bool>;
  { device.free_bytes() } -> std::same_as<std::int64_t>;
  { device.can_read(to) } -> std::same_as<bool>;
};

template <class D>
concept HasOwnMemory = Accelerator<D> || std::same_as<D, PlannedGpu>;

}  // namespace detail
}  // namespace zerocore
