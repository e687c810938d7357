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

/// Names one of an accelerator's four streams. Each runs its work in order, and at the same time as the others.
enum class StreamRole {
  compute,   ///< The one on which the model's own work runs.
  upload,    ///< Copies from the host.
  download,  ///< Copies to the host.
  network,   ///< Transfers between ranks, and the kernels that must not wait for the model.
  host,      ///< No stream: the calling thread does the work at once. A device is never given this.
};

/// An event that was recorded on a stream. A stream's first is at least 1, and each later one is larger.
using EventId = std::uint64_t;

/// A device with memory of its own, and streams as CUDA has them. One thread at a time calls it. None of these calls
/// need wait for the work that it queues.
///
/// - `open()` is called first, on the optimizer's own copy. Its result is handed to the communicator, as
///   ConnectContext::network.
/// - `copy(stream, to, from, bytes)` works between any of its allocations, and `zero(stream, to, bytes)` on its own
///   memory.
/// - `launch(stream, kernels)` takes a KernelLaunch of any type. Kernels also use its Memory::host allocations.
/// - `record(stream)` returns an event that completes when the stream's work so far has.
/// - `wait(waiting, stream, event)` makes later work on `waiting` wait for an event of `stream`.
/// - `is_complete(stream, event)` asks without blocking. It throws if work has failed.
/// - `free_bytes()` is how much of its memory can still be allocated.
///
/// Optional members: `bool can_read(const void*)` lets Gradients::add refuse memory that kernels cannot read.
/// `void follow_caller()` comes at the start of each call to the optimizer, for a device on which each thread has a
/// compute stream of its own.
template <class D>
concept AcceleratorDevice = ComputeDevice<D> &&
    requires(D& device, StreamRole stream, EventId event, void* pointer, std::int64_t bytes) {
  { device.open() } -> std::same_as<DeviceQueue>;
  device.copy(stream, pointer, pointer, bytes);
  device.zero(stream, pointer, bytes);
  { device.record(stream) } -> std::same_as<EventId>;
  device.wait(stream, stream, event);
  { device.is_complete(stream, event) } -> std::same_as<bool>;
  { device.free_bytes() } -> std::same_as<std::int64_t>;
};

namespace detail {

template <class D>
concept HasOwnMemory = AcceleratorDevice<D> || std::same_as<D, PlannedGpu>;

/// A device that was meant for an accelerator, but is not one, would silently be taken for an allocator of host memory.
template <class D>
constexpr bool check_device_members() {
  constexpr bool records = requires(D & device) { device.record(StreamRole::compute); };
  constexpr bool queries = requires(D & device) { device.is_complete(StreamRole::compute, EventId{}); };
  static_assert(AcceleratorDevice<D> || !(records || queries),
                "This device has events, but lacks some other member of an AcceleratorDevice, or has it with another "
                "signature. Add static_assert(zerocore::AcceleratorDevice<YourDevice>) to see which.");
  return true;
}

}  // namespace detail
}  // namespace zerocore
