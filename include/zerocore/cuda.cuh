#pragma once

// CudaDevice, the placement that adapts to it, and views for Thrust. Compile with nvcc.

#include <zerocore/kernels/cuda/cuda_device.cuh>
#include <zerocore/kernels/cuda/device_range.cuh>
#include <zerocore/placement/auto_placement.hpp>
#include <zerocore/zerocore.hpp>
