#pragma once

// CudaDevice, and the placement that adapts to it. Compile with nvcc.

#include <zerocore/kernels/cuda/cuda_device.cuh>
#include <zerocore/placement/auto_placement.hpp>
#include <zerocore/zerocore.hpp>
