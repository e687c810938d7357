#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/job.hpp"

namespace example {

/// Makes this rank's GPU the current one. All ranks are on one machine.
inline void choose_gpu(const Job& job) {
  int gpus = 0;
  cudaError_t result = cudaGetDeviceCount(&gpus);
  if (result == cudaSuccess && gpus < job.ranks) {
    throw std::invalid_argument("--ranks can be at most the number of GPUs, " + std::to_string(gpus));
  }
  if (result == cudaSuccess) result = cudaSetDevice(job.rank);
  if (result != cudaSuccess) {
    throw std::runtime_error(std::string("this needs an NVIDIA GPU: ") + cudaGetErrorString(result));
  }
}

}  // namespace example
