// cuBLAS's product of column-major bf16 matrices, by its definition.
#include <zerocore/numeric/half.hpp>

#include "cublas_v2.h"
#include "machine.hpp"

struct cublasContext {  // NOLINT(readability-identifier-naming)
  cudaStream_t stream = nullptr;
};

namespace stand_in {
namespace {

struct Operand {
  const zerocore::bf16* data;
  std::ptrdiff_t stride;
  bool transposed;
  int rows, columns;  // after transposition

  [[nodiscard]] bool valid() const { return stride >= (transposed ? columns : rows); }
  [[nodiscard]] std::ptrdiff_t offset(int row, int column) const {
    return transposed ? column + row * stride : row + column * stride;
  }
  [[nodiscard]] float at(int row, int column) const { return static_cast<float>(data[offset(row, column)]); }
  void use(Access access) const {
    touch(data, 2 * static_cast<std::size_t>(offset(rows - 1, columns - 1) + 1), 2, access);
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
                            const void* alpha, const void* a, cudaDataType, int lda, const void* b, cudaDataType,
                            int ldb, const void* beta, void* c, cudaDataType, int ldc, cublasComputeType_t,
                            cublasGemmAlgo_t) {
  using stand_in::Access;
  using zerocore::bf16;
  const stand_in::Operand left{static_cast<const bf16*>(a), lda, op_a == CUBLAS_OP_T, m, k};
  const stand_in::Operand right{static_cast<const bf16*>(b), ldb, op_b == CUBLAS_OP_T, k, n};
  const stand_in::Operand old{static_cast<const bf16*>(c), ldc, false, m, n};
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
        static_cast<bf16*>(c)[old.offset(row, column)] =
            bf16(scale * sum + (keep == 0 ? 0 : keep * old.at(row, column)));
      }
    }
  });
  return result == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
