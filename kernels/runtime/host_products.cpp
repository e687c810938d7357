#include <memory>

#include <zerocore/engine/binding/matrix_kernels.hpp>

#if defined(ZEROCORE_DETAIL_ONEDNN)
#include <zerocore/matrices/onednn.hpp>
#endif

namespace zerocore::detail::runtime {

std::unique_ptr<MatrixKernels> host_matrix_kernels() {
#if defined(ZEROCORE_DETAIL_ONEDNN)
  return std::make_unique<BoundMatrixKernels<void>>(nullptr);
#else
  throw UsageError("the rule 'muon' needs oneDNN on the host: install that, and build zerocore::runtime again");
#endif
}

}  // namespace zerocore::detail::runtime
