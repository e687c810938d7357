// Owners for the CUDA runtime's objects, and its errors as exceptions.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <memory>
#include <type_traits>

#include <zerocore/errors.hpp>
#include <zerocore/layout/memory_usage.hpp>
#include <zerocore/numeric/scalars.hpp>

namespace zerocore::detail {

/// Clears the runtime's record of our own failure, which the user's next kernel launch would take for its own.
inline bool cuda_succeeded(cudaError_t result) {
  if (result != cudaSuccess) cudaGetLastError();
  return result == cudaSuccess;
}

inline void check_cuda(cudaError_t result, const char* doing) {
  if (!cuda_succeeded(result)) fail<Error>("CUDA failed while ", doing, ": ", cudaGetErrorString(result));
}

/// The calling thread's device. This is the first call to CUDA, so it is the one to meet a machine without a GPU.
inline int current_cuda_device() {
  int count = 0, index = 0;
  if (const cudaError_t result = cudaGetDeviceCount(&count); !cuda_succeeded(result)) {
    fail<Error>("there is no usable NVIDIA GPU (", cudaGetErrorString(result),
                "): install or update the driver, or train with HostDevice");
  }
  check_cuda(cudaGetDevice(&index), "finding the current device");
  return index;
}

/// Makes a device current for a scope, since calls may come from any thread. If that fails, so does the next call.
class OnDevice {
 public:
  explicit OnDevice(int index) : index_(index), previous_(index) {
    cuda_succeeded(cudaGetDevice(&previous_));
    cuda_succeeded(cudaSetDevice(index_));
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    if (previous_ != index_) cuda_succeeded(cudaSetDevice(previous_));
  }

 private:
  int index_, previous_;
};

struct CudaDeleter {
  void operator()(cudaStream_t stream) const { cuda_succeeded(cudaStreamDestroy(stream)); }
  void operator()(cudaEvent_t event) const { cuda_succeeded(cudaEventDestroy(event)); }
  void operator()(cudaGraph_t graph) const { cuda_succeeded(cudaGraphDestroy(graph)); }
  void operator()(cudaGraphExec_t graph) const { cuda_succeeded(cudaGraphExecDestroy(graph)); }
};

template <class Handle>
using CudaOwner = std::unique_ptr<std::remove_pointer_t<Handle>, CudaDeleter>;
using CudaStream = CudaOwner<cudaStream_t>;
using CudaEvent = CudaOwner<cudaEvent_t>;

#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM)
constexpr bool null_stream_is_per_thread = true;
#else
constexpr bool null_stream_is_per_thread = false;
#endif

/// A stream of the highest priority: the model waits for what it carries, so that should not queue behind the model.
inline CudaStream make_stream() {
  int least = 0, greatest = 0;
  check_cuda(cudaDeviceGetStreamPriorityRange(&least, &greatest), "creating a stream");
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest), "creating a stream");
  return CudaStream(stream);
}

inline CudaEvent make_event() {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return CudaEvent(event);
}

inline bool has_happened(cudaEvent_t event) {
  const cudaError_t state = cudaEventQuery(event);
  if (state != cudaErrorNotReady) check_cuda(state, "running queued work");
  return state == cudaSuccess;
}

/// Device memory, or pinned memory for the host. Null when there is no room. It may be called during a capture.
inline void* cuda_allocate(Memory memory, std::int64_t bytes) {
  void* pointer = nullptr;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t result = memory == Memory::device ? cudaMalloc(&pointer, to_size(bytes))
                                                      : cudaHostAlloc(&pointer, to_size(bytes), cudaHostAllocDefault);
  cudaThreadExchangeStreamCaptureMode(&mode);
  if (!cuda_succeeded(result) && result == cudaErrorMemoryAllocation) return nullptr;
  check_cuda(result, "allocating memory");
  return pointer;
}

struct CudaFree {
  Memory memory;

  void operator()(void* pointer) const {
    cuda_succeeded(memory == Memory::device ? cudaFree(pointer) : cudaFreeHost(pointer));
  }
};

}  // namespace zerocore::detail
