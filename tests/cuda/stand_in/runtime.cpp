// The CUDA runtime's calls, on the current World.
#include <cstdlib>
#include <cstring>
#include <tuple>
#include <utility>

#include "calls.hpp"

namespace stand_in {
namespace {

constexpr int poison = 0xff;  // NaN in f16, bf16 and float

cudaError_t allocate(void** pointer, std::size_t bytes, bool pinned) {
  return device_call([&](World& world, Device& device) {
    if (bytes == 0) return world.violate("an allocation of no bytes");
    if (breaks_capture(world)) return cudaErrorStreamCaptureUnsupported;
    std::size_t& used = pinned ? device.counters.pinned_bytes : device.counters.device_bytes;
    const std::size_t capacity = pinned ? world.config.pinned_bytes : world.config.device_bytes;
    const bool injected = world.allocations_until_failure >= 0 && world.allocations_until_failure-- == 0;
    if (injected || bytes > capacity - used) {
      ++device.counters.failed_allocations;
      return cudaErrorMemoryAllocation;
    }
    auto* data = pinned ? static_cast<std::byte*>(::operator new (bytes, std::align_val_t{Arena::alignment}))
                        : device.arena.find_room(bytes, world.allocations);
    if (data == nullptr) return cudaErrorMemoryAllocation;
    if (!pinned) device.arena.set_accessible(true);
    *pointer = data;
    if (pinned || !world.config.hollow) std::memset(data, world.config.hollow ? 0 : poison, bytes);
    world.allocations.emplace(data, Allocation{data, bytes, current_device, pinned});
    used += bytes;
    ++device.counters.allocations;
    device.counters.peak_device_bytes = std::max(device.counters.peak_device_bytes, device.counters.device_bytes);
    return cudaSuccess;
  });
}

cudaError_t release(void* pointer, bool pinned) {
  return driver_call([&](World& world) {
    if (pointer == nullptr) return cudaSuccess;
    if (breaks_capture(world)) return cudaErrorStreamCaptureUnsupported;
    world.await_all_kernels(current_device);
    const auto found = world.allocations.find(static_cast<std::byte*>(pointer));
    if (found == world.allocations.end() || found->second.pinned != pinned) return world.violate("a bad free");
    const Allocation& allocation = found->second;
    Device& device = world.device(allocation.device);
    if (device.error == cudaSuccess && !allocation.history.ended_by(device.host_clock)) {
      world.violate("memory was freed before the host had seen its last use end");
    }
    (pinned ? device.counters.pinned_bytes : device.counters.device_bytes) -= allocation.bytes;
    world.allocations.erase(found);
    if (pinned) ::operator delete (pointer, std::align_val_t{Arena::alignment});
    return device.error;
  });
}

bool on_a_device(const World& world, const void* address) {
  return std::ranges::any_of(world.devices, [&](const Device& device) { return device.arena.holds(address); });
}

/// Notes where the kernel's own variables begin: it may use those freely.
__attribute__((noinline)) void run_kernel(World& world, const std::function<void()>& kernel) {
  world.kernel_frame = __builtin_frame_address(0);
  kernel();
  world.kernel_frame = nullptr;
}

/// Checks what a kernel touched, as a few long ranges.
void check_touches(World& world, Stream& stream) {
  std::ranges::sort(world.touches, {}, [](const Touch& t) { return std::tuple(t.access, t.address); });
  for (auto next = world.touches.begin(); next != world.touches.end();) {
    const Touch first = *next;
    const std::byte* end = first.address;
    for (; next != world.touches.end() && next->access == first.access && next->address <= end; ++next) {
      end = std::max(end, next->address + next->bytes);
    }
    world.device(stream.device).counters.kernel_bytes += static_cast<std::size_t>(end - first.address);
    world.access(stream, first.address, static_cast<std::size_t>(end - first.address), first.access, "a kernel");
  }
  world.touches.clear();
}

cudaError_t enqueue_kernel(cudaStream_t handle, std::function<void()> kernel, std::size_t threads = 0) {
  return stream_work(handle, [kernel = std::move(kernel), threads](World& world, Stream& stream) {
    ++world.device(stream.device).counters.launches;
    world.enqueue(stream, [&world, &stream, kernel](auto&) {
      if (world.config.hollow) return true;
      world.device(stream.device).arena.set_accessible(true);
      run_kernel(world, kernel);
      check_touches(world, stream);
      return true;
    });
    world.charge(stream, 128 * threads, &Speeds::device_memory);
    return cudaSuccess;
  });
}

}  // namespace

cudaError_t launch(cudaStream_t handle, std::function<void()> kernel) {
  const cudaError_t result = enqueue_kernel(handle, std::move(kernel));
  // A launch has no result of its own, so it takes the blame for an earlier failure that nobody cleared.
  return result != cudaSuccess ? result : cudaGetLastError();
}

__attribute__((noinline)) void touch(const void* address, std::size_t bytes, std::size_t alignment, Access access) {
  if (reinterpret_cast<std::uintptr_t>(address) % alignment != 0) current_world->violate("a misaligned access");
  const bool own_variable = __builtin_frame_address(0) < address && address < current_world->kernel_frame;
  if (!own_variable) current_world->touches.push_back({static_cast<const std::byte*>(address), bytes, access});
}

}  // namespace stand_in

using namespace stand_in;

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInsufficientDriver:
      return "the stand-in has no driver";
    case cudaErrorECCUncorrectable:
      return "uncorrectable ECC error";
    default:
      return "an error of the stand-in";
  }
}

cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaGetDeviceCount(int* count) {
  return driver_call([&](World& world) {
    *count = world.config.devices;
    return cudaSuccess;
  });
}

cudaError_t cudaGetDevice(int* device) {
  return driver_call([&](World&) {
    *device = current_device;
    return cudaSuccess;
  });
}

cudaError_t cudaSetDevice(int device) {
  return driver_call([&](World& world) {
    if (device < 0 || device >= world.config.devices) return cudaErrorInvalidDevice;
    current_device = device;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return driver_call([&](World& world) {
    *value = world.config.numa_node;
    return cudaSuccess;
  });
}

cudaError_t cudaMalloc(void** pointer, std::size_t bytes) { return allocate(pointer, bytes, false); }
cudaError_t cudaFree(void* pointer) { return release(pointer, false); }
cudaError_t cudaHostAlloc(void** pointer, std::size_t bytes, unsigned) { return allocate(pointer, bytes, true); }
cudaError_t cudaFreeHost(void* pointer) { return release(pointer, true); }

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return device_call([&](World& world, Device& device) {
    *total = world.config.device_bytes + world.config.phantom_bytes;
    *free = *total - device.counters.device_bytes;
    return cudaSuccess;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return device_call([&](World& world, Device&) {
    *attributes = {cudaMemoryTypeUnregistered, -2};
    if (const Allocation* found = world.find(pointer, 1)) {
      *attributes = {found->pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice, found->device};
    }
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind, cudaStream_t handle) {
  return stream_work(handle, [=](World& world, Stream& stream) {
    if (bytes == 0) return cudaSuccess;
    const bool to_device = on_a_device(world, to), from_device = on_a_device(world, from);
    if (kind != cudaMemcpyDefault && kind != 2 * int{from_device} + int{to_device}) {
      return world.violate("a copy's direction does not fit its pointers");
    }
    if (static_cast<const std::byte*>(from) + bytes > to && static_cast<std::byte*>(to) + bytes > from) {
      return world.violate("a copy overlaps itself");
    }
    const bool to_pageable = !to_device && world.find(to, 1) == nullptr;
    const bool from_pageable = !from_device && world.find(from, 1) == nullptr;
    Counters& counters = world.device(stream.device).counters;
    if (to_device != from_device) (to_device ? counters.uploaded_bytes : counters.downloaded_bytes) += bytes;
    if (to_device && from_device) counters.local_bytes += 2 * bytes;
    world.enqueue(stream, [=, &world, &stream](auto&) {
      if (world.config.hollow) return true;
      if ((from_pageable || world.access(stream, from, bytes, Access::read, "a copy")) &&
          (to_pageable || world.access(stream, to, bytes, Access::write, "a copy"))) {
        std::memcpy(to, from, bytes);
      }
      return true;
    });
    to_device == from_device ? world.charge(stream, 2 * bytes, &Speeds::device_memory)
                             : world.charge(stream, bytes, &Speeds::bus);
    if (!to_pageable && !from_pageable) return cudaSuccess;
    ++counters.pageable_copies;
    return world.one_in(2) ? world.synchronize(world.end_of(stream)) : cudaSuccess;
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t handle) {
  return stream_work(handle, [=](World& world, Stream& stream) {
    world.device(stream.device).counters.local_bytes += bytes;
    world.enqueue(stream, [=, &world, &stream](auto&) {
      if (world.config.hollow) return true;
      if (bytes != 0 && world.access(stream, to, bytes, Access::write, "a memset")) std::memset(to, value, bytes);
      return true;
    });
    world.charge(stream, bytes, &Speeds::device_memory);
    return cudaSuccess;
  });
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** arguments, std::size_t,
                             cudaStream_t stream) {
  if (blocks.x == 0) return driver_call([](World& world) { return world.violate("a launch of no thread blocks"); });
  const KernelCode& code = *static_cast<const KernelCode*>(kernel);
  return enqueue_kernel(stream, code(static_cast<int>(blocks.x), static_cast<int>(threads.x), arguments),
                        std::size_t{blocks.x} * threads.x);
}

// It runs under the lock, so one that calls CUDA hangs, as it may on a GPU.
cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void* argument) {
  return stream_work(handle, [=](World& world, Stream& stream) {
    world.enqueue(stream, [=](auto&) {
      function(argument);
      return true;
    });
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return device_call([&](World&, Device&) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return device_call([&](World& world, Device&) {
    *stream = reinterpret_cast<cudaStream_t>(&world.add_stream(current_device));
    return cudaSuccess;
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  return driver_call([&](World& world) {
    for (Stream& stream : world.streams) {
      if (&stream == reinterpret_cast<Stream*>(handle) && !std::exchange(stream.destroyed, true)) return cudaSuccess;
    }
    return world.violate("a stream that does not exist was destroyed");
  });
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return stream_call(handle, [](World& world, Stream& stream) {
    return stream.capture ? invalidate(world, *stream.capture, "a query")
                          : world.poll(world.end_of(stream), stream.polls);
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return stream_call(handle, [](World& world, Stream& stream) {
    return stream.capture ? invalidate(world, *stream.capture, "a wait") : world.synchronize(world.end_of(stream));
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream_handle, cudaEvent_t event_handle, unsigned) {
  return stream_call(stream_handle, [&](World& world, Stream& stream) {
    return event_call(world, event_handle, [&](const Event& event) {
      if (event.capture || stream.capture) return capture_wait(world, stream, event);
      const Stream* awaited = event.point.stream;
      if (awaited == nullptr) return cudaSuccess;
      if (world.lost_wait && world.lost_wait({stream.ordinal, awaited->ordinal})) return cudaSuccess;
      world.make_wait(stream, event.point);
      return cudaSuccess;
    });
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned) {
  return device_call([&](World& world, Device&) {
    auto event = std::make_unique<Event>(Event{current_device});
    *handle = reinterpret_cast<cudaEvent_t>(event.get());
    world.events.emplace(*handle, std::move(event));
    return cudaSuccess;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  return driver_call([&](World& world) {
    return world.events.erase(handle) == 1 ? cudaSuccess : world.violate("an event that does not exist was destroyed");
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event_handle, cudaStream_t stream_handle) {
  return stream_call(stream_handle, [&](World& world, Stream& stream) {
    return event_call(world, event_handle, [&](Event& event) {
      if (event.device != stream.device) return world.violate("an event was recorded on another device's stream");
      event.capture = stream.capture;
      event.point = stream.capture ? capture_record(world, stream) : world.end_of(stream);
      world.idle_polls = 0;
      return cudaSuccess;
    });
  });
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  return driver_call([&](World& world) {
    if (breaks_capture(world)) return cudaErrorStreamCaptureUnsupported;
    return event_call(world, handle, [&](Event& event) {
      return event.capture ? world.violate("a query of a captured event") : world.poll(event.point, event.point.polls);
    });
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  return driver_call([&](World& world) {
    if (breaks_capture(world)) return cudaErrorStreamCaptureUnsupported;
    return event_call(world, handle, [&](const Event& event) {
      return event.capture ? world.violate("a wait for a captured event") : world.synchronize(Point(event.point));
    });
  });
}
