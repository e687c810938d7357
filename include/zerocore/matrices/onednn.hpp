// Matrix products on the host, by oneDNN.
#pragma once

#include <oneapi/dnnl/dnnl.h>

#include <cstdint>

#include <zerocore/errors.hpp>
#include <zerocore/matrices/products.hpp>

#if defined(_OPENMP)
#include <omp.h>
#endif

namespace zerocore::detail {

/// In fp32 only.
template <>
class Products<void> {
 public:
  explicit Products(void*) {}

  static void multiply(const Gemm& gemm, [[maybe_unused]] int threads) {
#if defined(_OPENMP)  // oneDNN takes as many threads as the calling thread's OpenMP setting allows.
    const int usual = omp_get_max_threads();
    omp_set_num_threads(threads);
#endif
    dnnl_status_t status = dnnl_success;
    for (std::int64_t i = 0; i < gemm.out.count && status == dnnl_success; ++i) {
      const auto at = [i](const MatrixBatch& batch) {
        return reinterpret_cast<float*>(batch.data) + i * batch.stride();
      };
      status = dnnl_sgemm(gemm.transpose_a ? 'T' : 'N', gemm.transpose_b ? 'T' : 'N', gemm.out.rows, gemm.out.columns,
                          gemm.depth(), gemm.alpha, at(gemm.a), gemm.a.columns, at(gemm.b), gemm.b.columns, gemm.beta,
                          at(gemm.out), gemm.out.columns);
    }
#if defined(_OPENMP)
    omp_set_num_threads(usual);
#endif
    if (status != dnnl_success) throw Error(text("dnnl_sgemm failed with status ", static_cast<int>(status)));
  }
};

}  // namespace zerocore::detail
