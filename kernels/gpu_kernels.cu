#include <zerocore/kernels/cuda/cuda_device.cuh>

#include "kernel_definitions.hpp"

namespace zerocore::detail::runtime {

template GradientKernels* gradient_kernels(Composition&, CudaDevice*, Config::Precision, Config::Sums);

DeviceAlgorithms* device_algorithms(Composition& owner, CudaDevice& gpu, const Stored& stored) {
  DeviceAlgorithms* algorithms = nullptr;
  with_view(stored, [&]<class View>(View) { algorithms = gpu.algorithms<View>(owner); });
  return algorithms;
}

}  // namespace zerocore::detail::runtime
