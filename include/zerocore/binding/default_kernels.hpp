// The host kernels of `Policies<>`. zerocore::core holds them, so an optimizer that changes only other policies
// compiles no kernel. See linkage.hpp.
#pragma once

#include <zerocore/binding/chunk_kernels.hpp>
#include <zerocore/storage/fp32.hpp>
#include <zerocore/storage/split_master.hpp>
#include <zerocore/update/adam.hpp>

// NOLINTBEGIN(bugprone-macro-parentheses): it takes keywords
#define ZEROCORE_DETAIL_DEFAULT_KERNELS(instantiate)                                                 \
  instantiate class BoundGradientKernels<void, bf16, float>;                                         \
  instantiate class BoundGradientKernels<void, float, float>;                                        \
  instantiate class BoundStateKernels<void, StateView<bf16, SplitMaster, Fp32Moments>, AdamW>;       \
  instantiate class BoundStateKernels<void, StateView<float, WeightsAreMaster, Fp32Moments>, AdamW>; \
  instantiate class BoundCodec<StateView<bf16, SplitMaster, Fp32Moments>>;                           \
  instantiate class BoundCodec<StateView<bf16, WeightsAreMaster, Fp32Moments>>;                      \
  instantiate class BoundCodec<StateView<float, WeightsAreMaster, Fp32Moments>>
// NOLINTEND(bugprone-macro-parentheses)

#if defined(ZEROCORE_DETAIL_COMPILED)
namespace zerocore::detail {
ZEROCORE_DETAIL_DEFAULT_KERNELS(extern template);
}
#endif
