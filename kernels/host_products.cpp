#include <zerocore/binding/composition.hpp>
#include <zerocore/binding/matrix_phase.hpp>

#if defined(ZEROCORE_DETAIL_ONEDNN)
#include <zerocore/matrices/onednn.hpp>
#endif

namespace zerocore::detail::runtime {

MatrixPhaseFactory* host_matrices(Composition& owner) {
#if defined(ZEROCORE_DETAIL_ONEDNN)
  return owner.make<BoundMatrixPhaseFactory<void>>(nullptr);
#else
  struct Refusal final : TransformPhaseFactory {
    std::unique_ptr<MatrixKernels> make_kernels() override {
      throw UsageError(
          "the rules 'muon' and 'normuon' need oneDNN on the host: install that, and build zerocore::runtime again");
    }
  };
  return owner.make<Refusal>();
#endif
}

}  // namespace zerocore::detail::runtime
