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
  static constexpr std::int64_t least_block = 96;

  explicit Products(void*) {}

  static bool has_bf16() { return false; }

  static void multiply(const Gemm& gemm, int) {
    const c10::InferenceMode no_graph;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    for (std::int64_t i = 0; i < gemm.count; ++i) {
      const auto view = [&](const Gemm::Operand& operand, std::int64_t rows, std::int64_t columns) {
        return at::from_blob(gemm.matrix(operand, i), {rows, columns}, {operand.row_step(), operand.column_step()},
                             at::kFloat);
      };
      view(gemm.out, gemm.rows, gemm.columns)
          .addmm_(view(gemm.a, gemm.rows, gemm.depth), view(gemm.b, gemm.depth, gemm.columns), gemm.beta, gemm.alpha);
    }
  }
};

MatrixPhaseFactory* runtime::host_matrices(Composition& owner) {
  return owner.make<BoundMatrixPhaseFactory<void>>(nullptr);
}

}  // namespace zerocore::detail
