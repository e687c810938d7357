#pragma once

// CudaDevice, and the placement that adapts to it. Compile with nvcc, and with kernels/ on the include path too.

#include <zerocore/gpu/cuda_device.cuh>
#include <zerocore/placement/auto_placement.hpp>
#include <zerocore/zerocore.hpp>
