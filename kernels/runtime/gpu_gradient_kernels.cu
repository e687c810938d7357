#include <zerocore/kernels/cuda/cuda_device.cuh>

#include "kernel_definitions.hpp"

namespace zerocore::detail::runtime {

template std::unique_ptr<GradientKernels> gradient_kernels(CudaDevice*, Config::Precision, Config::Sums);

}  // namespace zerocore::detail::runtime
