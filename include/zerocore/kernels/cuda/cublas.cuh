// Matrix products on a GPU, by cuBLAS.
#pragma once

#include <cublas_v2.h>

#include <cstdint>
#include <utility>

#include <zerocore/binding/matrix_phase.hpp>
#include <zerocore/kernels/cuda/cuda_device.cuh>

namespace zerocore::detail {

/// It has a handle of its own, so the program's math mode does not reach it: fp32 products never use TF32.
template <>
class Products<CudaDevice> {
 public:
  /// Such a block has 256 tiles of 128 x 128, about two for each SM of an H100.
  static constexpr std::int64_t least_block = 2048;

  explicit Products(const CudaDevice* device) : index_(device->index()), stream_(device->model_stream()) {
    const OnDevice current(index_);
    check(cublasCreate(&handle_), "cublasCreate");
  }
  Products(const Products&) = delete;
  Products& operator=(const Products&) = delete;

  ~Products() {
    const OnDevice current(index_);
    cublasDestroy(handle_);
  }

  [[nodiscard]] static bool has_bf16() { return true; }

  /// cuBLAS is column-major, so it sees every matrix transposed, and is asked for `b * a`.
  void multiply(const Gemm& gemm, int) {
    const OnDevice current(index_);
    check(cublasSetStream(handle_, stream_), "cublasSetStream");
    const cudaDataType type = gemm.type == DataType::f32 ? CUDA_R_32F : CUDA_R_16BF;
    const auto operation = [](bool transposed) { return transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    check(cublasGemmStridedBatchedEx(
              handle_, operation(gemm.b.transposed), operation(gemm.a.transposed), narrow(gemm.columns),
              narrow(gemm.rows), narrow(gemm.depth), &gemm.alpha, gemm.b.data, type, narrow(gemm.b.pitch),
              gemm.b.stride, gemm.a.data, type, narrow(gemm.a.pitch), gemm.a.stride, &gemm.beta, gemm.out.data, type,
              narrow(gemm.out.pitch), gemm.out.stride, narrow(gemm.count), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
          "cublasGemmStridedBatchedEx");
  }

 private:
  static int narrow(std::int64_t extent) {
    if (!std::in_range<int>(extent)) fail<Error>("cuBLAS cannot multiply a matrix with a side of ", extent);
    return static_cast<int>(extent);
  }

  static void check(cublasStatus_t status, const char* call) {
    if (status != CUBLAS_STATUS_SUCCESS) fail<Error>(call, " failed: ", cublasGetStatusString(status));
  }

  int index_;
  cudaStream_t stream_;
  cublasHandle_t handle_ = nullptr;
};

}  // namespace zerocore::detail
