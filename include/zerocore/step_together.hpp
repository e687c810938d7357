#pragma once

#include <functional>
#include <vector>

#include <zerocore/optimizer_base.hpp>

namespace zerocore {

/// A collective call of each optimizer: steps them as if they were one, and returns their results in order. Each clips
/// to its own `max_grad_norm` by the norm of all their gradients together, and reports that norm. If one overflows, is
/// discarded or refuses its step, the others' steps are vetoed.
ZEROCORE_DETAIL_CORE std::vector<StepResult> step_together(
    const std::vector<std::reference_wrapper<OptimizerBase>>& optimizers, const StepOptions& options = {});

}  // namespace zerocore

#if defined(ZEROCORE_DETAIL_DEFINES_CORE)
#include <zerocore/step_together.ipp>
#endif
