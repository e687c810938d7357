// Raw CUDA objects for the tests that work beneath the optimizer.
#pragma once

#include <algorithm>
#include <string_view>
#include <utility>

#include "stand_in/machine.hpp"

/// Two streams, an event and a little memory of each kind, on one device, which becomes the current one.
struct RawGpu {
  static constexpr std::size_t bytes = 64;

  explicit RawGpu(int index = 0) {
    cudaSetDevice(index);
    cudaStreamCreateWithPriority(&first, cudaStreamNonBlocking, 0);
    cudaStreamCreateWithPriority(&second, cudaStreamNonBlocking, 0);
    cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
    cudaMalloc(reinterpret_cast<void**>(&device), bytes);
    cudaHostAlloc(reinterpret_cast<void**>(&pinned), bytes, cudaHostAllocDefault);
  }
  RawGpu(const RawGpu&) = delete;
  RawGpu& operator=(const RawGpu&) = delete;
  ~RawGpu() {
    for (cudaStream_t stream : {first, second}) cudaStreamSynchronize(stream);
    for (cudaStream_t stream : {first, second}) cudaStreamDestroy(stream);
    cudaEventDestroy(event);
    cudaFree(device);
    cudaFreeHost(pinned);
  }

  /// Sets the first elements of the device's memory, in the order of the first stream.
  void upload(std::initializer_list<float> values) const {
    std::ranges::copy(values, pinned);
    cudaMemcpyAsync(device, pinned, values.size() * sizeof(float), cudaMemcpyHostToDevice, first);
  }

  float download(cudaStream_t stream, int element = 0) const {
    cudaMemcpyAsync(pinned, device + element, sizeof(float), cudaMemcpyDeviceToHost, stream);
    cudaStreamSynchronize(stream);
    return *pinned;
  }

  cudaStream_t first = nullptr, second = nullptr;
  cudaEvent_t event = nullptr;
  float* device = nullptr;
  float* pinned = nullptr;
};

/// Takes the machine's violations, and says whether one of them holds these words.
inline bool violated(stand_in::Machine& machine, std::string_view words) {
  return std::ranges::any_of(machine.take_violations(),
                             [&](const std::string& what) { return what.find(words) != std::string::npos; });
}
