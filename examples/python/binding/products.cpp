// Muon's products on the host, by PyTorch, which has a BLAS already. This takes the place of the runtime's oneDNN.

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <zerocore/binding/matrix_phase.hpp>
#include <zerocore/runtime/kernels.hpp>

namespace zerocore::detail {

template <>
class Products<void> {
 public:
  explicit Products(void*) {}

  static void multiply(const Gemm& gemm, int) {
    const c10::InferenceMode no_graph;
    const auto view = [](const MatrixBatch& batch, std::int64_t i, bool transposed) {
      const at::Tensor matrix = at::from_blob(reinterpret_cast<float*>(batch.data) + i * batch.stride(),
                                              {batch.rows, batch.columns}, at::kFloat);
      return transposed ? matrix.t() : matrix;
    };
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    for (std::int64_t i = 0; i < gemm.out.count; ++i)
      view(gemm.out, i, false)
          .addmm_(view(gemm.a, i, gemm.transpose_a), view(gemm.b, i, gemm.transpose_b), gemm.beta, gemm.alpha);
  }
};

MatrixPhaseFactory* runtime::host_matrices(Composition& owner) {
  return owner.make<BoundMatrixPhaseFactory<void>>(nullptr);
}

}  // namespace zerocore::detail
