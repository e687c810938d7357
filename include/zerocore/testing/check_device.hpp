#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include <zerocore/deadline.hpp>
#include <zerocore/device/compute_device.hpp>
#include <zerocore/kernels/gradient_kernels.hpp>
#include <zerocore/kernels/kernel_launch.hpp>
#include <zerocore/testing/non_conforming.hpp>

namespace zerocore {
namespace detail {

/// Buffers that a check has taken from a device.
template <class D>
class DeviceTrial {
 public:
  explicit DeviceTrial(D& device) : device_(device) {}
  DeviceTrial(const DeviceTrial&) = delete;
  DeviceTrial& operator=(const DeviceTrial&) = delete;
  ~DeviceTrial() {
    if (busy_) return;  // its streams may still use them
    for (const Held& held : held_) device_.deallocate(held.memory, held.pointer, held.bytes);
  }

  template <class T = std::byte>
  T* allocate(Memory memory, std::int64_t bytes) {
    const auto address = [](const void* pointer) { return reinterpret_cast<std::intptr_t>(pointer); };
    void* const pointer = device_.allocate(memory, bytes);
    promise(pointer != nullptr, "there is no room for ", bytes, " bytes of ", to_string(memory), " memory");
    held_.push_back({memory, pointer, bytes});
    promise(address(pointer) % 256 == 0, "a buffer of ", bytes, " bytes is not 256-byte aligned");
    for (const Held& other : std::span(held_).first(held_.size() - 1)) {
      promise(other.memory != memory || address(pointer) >= address(other.pointer) + other.bytes ||
                  address(other.pointer) >= address(pointer) + bytes,
              "buffers of ", other.bytes, " and ", bytes, " bytes overlap");
    }
    return static_cast<T*>(pointer);
  }

  /// Values go up, through a kernel on each stream that runs kernels, and down, ordered by events alone. The upload
  /// stream is kept busy first, so that a stream which does not wait gets ahead of it.
  void check_streams() {
    using enum StreamRole;
    constexpr std::int64_t size = 1 << 20, bytes = 4 * size;
    float *const given = allocate<float>(Memory::host, bytes), *const result = allocate<float>(Memory::host, bytes);
    float *const term = allocate<float>(Memory::device, bytes), *const sum = allocate<float>(Memory::device, bytes);
    auto* const stats = allocate<GradientStats>(Memory::host, sizeof(GradientStats));
    const auto add = [&](StreamRole stream, GradientStats* measured) {
      const AddKernel<float> kernel{term, sum, true, false};
      device_.launch(stream, KernelLaunch<AddKernel<float>, true>(
                                 {{kernel, {0, size / 2}, nullptr}, {kernel, {size / 2, size / 2}, measured}}));
    };
    std::fill_n(given, size, 3.0F);
    std::fill_n(result, size, -1.0F);
    *stats = {};

    busy_ = true;
    device_.copy(upload, sum, result, bytes);
    for (int turn = 0; turn < 64; ++turn) device_.copy(upload, term, result, bytes);
    device_.copy(upload, term, given, bytes);
    device_.wait(compute, upload, record(upload));
    device_.zero(compute, sum, bytes);
    add(compute, nullptr);
    device_.wait(network, compute, record(compute));
    add(network, stats);
    device_.wait(download, network, record(network));
    device_.copy(download, result, sum, bytes);
    await(download);
    const bool arrived = std::count(result, result + size, 6.0F) == size;
    for (const StreamRole stream : {compute, upload, download, network}) await(stream);
    busy_ = false;

    promise(arrived, "a sum that went through all four streams came back wrong or late: check copy() and zero(), ",
            "that wait() orders streams, that launch() runs every task, and that is_complete() is false until the work "
            "is done");
    promise(stats->magnitudes == 3.0 * size, "a kernel could not write its result to the device's Memory::host");
    promise(device_.free_bytes() >= 0, "free_bytes() is negative");
  }

 private:
  struct Held {
    Memory memory;
    void* pointer;
    std::int64_t bytes;
  };

  EventId record(StreamRole stream) {
    EventId& last = last_[static_cast<std::size_t>(stream)];
    const EventId event = device_.record(stream);
    promise(event > last, "record() returned ", event, " after ", last, ", but a stream's events must rise from 1");
    return last = event;
  }

  void await(StreamRole stream) {
    const EventId event = record(stream);
    promise(poll_until(Seconds(60), [&] { return device_.is_complete(stream, event); }),
            "an event was not complete after 60 s");
  }

  D& device_;
  std::vector<Held> held_;
  EventId last_[4] = {};
  bool busy_ = false;
};

}  // namespace detail

namespace testing {

/// Buffers of up to 4 MiB must be 256-byte aligned and must not overlap. An AcceleratorDevice is also opened, and must
/// order copies and kernels across its streams. That takes 14 MB of its memory.
template <ComputeDevice D>
void check_device(D& device) {
  static_assert(detail::check_device_members<D>());
  if constexpr (AcceleratorDevice<D>) static_cast<void>(device.open());
  detail::DeviceTrial<D> trial(device);
  for (const std::int64_t bytes : {1, 24, 256, 1000, 257, 3, 70'000, 4 << 20}) {
    trial.allocate(Memory::host, bytes);
    if constexpr (AcceleratorDevice<D>) trial.allocate(Memory::device, bytes);
  }
  if constexpr (AcceleratorDevice<D>) trial.check_streams();
}

/// The same, for a temporary.
template <ComputeDevice D>
requires std::is_object_v<D>
void check_device(D&& device) { check_device(device); }

}  // namespace testing
}  // namespace zerocore
