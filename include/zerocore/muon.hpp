#pragma once

// Muon and NorMuon, and the library that multiplies the matrices of any MatrixRule: cuBLAS under nvcc, and otherwise
// oneDNN. Link zerocore::muon.

#include <zerocore/update/nor_muon.hpp>

#if defined(__CUDACC__)
#include <zerocore/kernels/cuda/cublas.cuh>
#else
#include <zerocore/matrices/onednn.hpp>
#endif
