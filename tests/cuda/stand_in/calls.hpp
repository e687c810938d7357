// What the CUDA runtime's calls have in common: the lock, the last error, and captures.
#pragma once

#include <memory>
#include <string>

#include "world.hpp"

namespace stand_in {

inline thread_local cudaError_t last_error = cudaSuccess;
inline thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
inline thread_local std::shared_ptr<Capture> own_capture;  ///< The one that this thread has begun.

inline cudaError_t invalidate(World& world, Capture& capture, const std::string& what) {
  capture.invalidated = true;
  world.violate(what + " during a capture");
  return cudaErrorStreamCaptureUnsupported;
}

/// For the calls that a capture forbids on its own thread and, in the global mode, on all.
inline bool breaks_capture(World& world) {
  if (capture_mode == cudaStreamCaptureModeRelaxed) return false;
  if (own_capture) invalidate(world, *own_capture, "a query, a wait or an allocation");
  world.capture_broken = world.capture_broken || world.capturing;
  return own_capture || world.capturing;
}

/// Makes a call that works on a dead context too, and remembers its failure as the runtime does.
template <class Body>
cudaError_t driver_call(Body body) {
  const Call call;
  const bool has_driver = current_world != nullptr && !current_world->devices.empty();
  if (has_driver) current_world->await_loading();
  const cudaError_t result = has_driver ? body(*current_world) : cudaErrorInsufficientDriver;
  if (result != cudaSuccess && result != cudaErrorNotReady) last_error = result;
  return result;
}

template <class Body>
cudaError_t device_call(Body body) {
  return driver_call([&](World& world) {
    Device& device = world.device(current_device);
    return device.error != cudaSuccess ? device.error : body(world, device);
  });
}

template <class Body>
cudaError_t stream_call(cudaStream_t handle, Body body) {
  return device_call([&](World& world, Device&) {
    Stream* stream = world.usable_stream(handle);
    return stream == nullptr ? cudaErrorInvalidValue : body(world, *stream);
  });
}

template <class Body>
cudaError_t event_call(World& world, cudaEvent_t handle, Body body) {
  const auto found = world.events.find(handle);
  return found == world.events.end() ? world.violate("an event that does not exist") : body(*found->second);
}

/// cudaEventRecord and cudaStreamWaitEvent, where the stream or the event belongs to a capture.
Point capture_record(World& world, Stream& stream);
cudaError_t capture_wait(World& world, Stream& stream, const Event& event);

/// A call that only queues work, and so may be captured. `body` must own its arguments.
template <class Body>
cudaError_t stream_work(cudaStream_t handle, Body body) {
  return stream_call(handle, [&](World& world, Stream& stream) {
    if (!stream.capture) return body(world, stream);
    stream.capture->add(stream, [&world, body](Stream& lane, auto&) { body(world, lane); });
    return stream.capture->invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
  });
}

}  // namespace stand_in
