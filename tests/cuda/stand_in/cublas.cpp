// cuBLAS's product of column-major matrices, by its definition.
#include <zerocore/numeric/half.hpp>

#include "cublas_v2.h"
#include "machine.hpp"

struct cublasContext {  // NOLINT(readability-identifier-naming)
  cudaStream_t stream = nullptr;
};

namespace stand_in {
namespace {

struct Operand {
  const void* data;
  cudaDataType type;
  std::ptrdiff_t stride;
  bool transposed;
  int rows, columns;  // after transposition

  [[nodiscard]] bool valid() const { return stride >= (transposed ? columns : rows); }
  [[nodiscard]] std::ptrdiff_t offset(int row, int column) const {
    return transposed ? column + row * stride : row + column * stride;
  }
  [[nodiscard]] std::size_t bytes() const { return type == CUDA_R_32F ? 4 : 2; }
  [[nodiscard]] float at(int row, int column) const {
    return type == CUDA_R_32F ? static_cast<const float*>(data)[offset(row, column)]
                              : static_cast<float>(static_cast<const zerocore::bf16*>(data)[offset(row, column)]);
  }
  void use(Access access) const {
    touch(data, bytes() * static_cast<std::size_t>(offset(rows - 1, columns - 1) + 1), bytes(), access);
  }
};

}  // namespace
}  // namespace stand_in

const char* cublasGetStatusString(cublasStatus_t) { return "an error of the stand-in"; }

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                            const void* alpha, const void* a, cudaDataType a_type, int lda, const void* b,
                            cudaDataType b_type, int ldb, const void* beta, void* c, cudaDataType c_type, int ldc,
                            cublasComputeType_t, cublasGemmAlgo_t) {
  using stand_in::Access;
  using zerocore::bf16;
  const stand_in::Operand left{a, a_type, lda, op_a == CUBLAS_OP_T, m, k};
  const stand_in::Operand right{b, b_type, ldb, op_b == CUBLAS_OP_T, k, n};
  const stand_in::Operand old{c, c_type, ldc, false, m, n};
  if (!left.valid() || !right.valid() || !old.valid()) return CUBLAS_STATUS_INVALID_VALUE;

  const float scale = *static_cast<const float*>(alpha), keep = *static_cast<const float*>(beta);
  const cudaError_t result = stand_in::launch(handle->stream, [=] {
    left.use(Access::read);
    right.use(Access::read);
    old.use(Access::write);
    for (int column = 0; column < n; ++column) {
      for (int row = 0; row < m; ++row) {
        float sum = 0;
        for (int i = 0; i < k; ++i) sum += left.at(row, i) * right.at(i, column);
        const float value = scale * sum + (keep == 0 ? 0 : keep * old.at(row, column));
        if (c_type == CUDA_R_32F) static_cast<float*>(c)[old.offset(row, column)] = value;
        if (c_type != CUDA_R_32F) static_cast<bf16*>(c)[old.offset(row, column)] = bf16(value);
      }
    }
  });
  return result == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                                          int n, int k, const void* alpha, const void* a, cudaDataType a_type, int lda,
                                          long long a_stride, const void* b, cudaDataType b_type, int ldb,
                                          long long b_stride, const void* beta, void* c, cudaDataType c_type, int ldc,
                                          long long c_stride, int count, cublasComputeType_t compute_type,
                                          cublasGemmAlgo_t algorithm) {
  const long long bytes = c_type == CUDA_R_32F ? 4 : 2;
  cublasStatus_t status = a_type == c_type && b_type == c_type ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
  for (int i = 0; i < count && status == CUBLAS_STATUS_SUCCESS; ++i) {
    status = cublasGemmEx(handle, op_a, op_b, m, n, k, alpha, static_cast<const char*>(a) + i * a_stride * bytes,
                          a_type, lda, static_cast<const char*>(b) + i * b_stride * bytes, b_type, ldb, beta,
                          static_cast<char*>(c) + i * c_stride * bytes, c_type, ldc, compute_type, algorithm);
  }
  return status;
}
