// As much of Thrust as the library and the CUDA example need.
#pragma once

#include <cstddef>
#include <functional>
#include <stdexcept>

#include "../machine.hpp"

#define __device__

namespace thrust::cuda {

struct Policy {
  bool waits = true;
  cudaStream_t stream = nullptr;
  std::function<char*(std::ptrdiff_t)> allocate{};

  template <class Allocator>
  Policy operator()(Allocator& allocator) const {
    return {waits, stream, [&allocator](std::ptrdiff_t bytes) { return allocator.allocate(bytes); }};
  }
  [[nodiscard]] Policy on(cudaStream_t chosen) const { return {waits, chosen, allocate}; }

  void run(const std::function<void()>& kernel) const {
    cudaError_t result = stand_in::launch(stream, kernel);
    if (result == cudaSuccess && waits) result = cudaStreamSynchronize(stream);
    if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
  }
};

inline const Policy par, par_nosync{false};

}  // namespace thrust::cuda
