// The library's files for nvcc, as C++.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "gpu.cu"
#include "gpu_kernels.cu"
// NOLINTEND(bugprone-suspicious-include)
