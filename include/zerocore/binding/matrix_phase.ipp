#pragma once

#include <zerocore/engine/step/transform_phase.hpp>

namespace zerocore::detail {

ZEROCORE_DETAIL_RARE_CORE MatrixNeeds plan_matrices(const MatrixSettings& settings) {
  return MatrixSchedules(settings).needs;
}

ZEROCORE_DETAIL_RARE_CORE std::shared_ptr<MatrixPhase> TransformPhaseFactory::make(Context& context, Shards& shards,
                                                                                   WeightFlow& weights) {
  return std::make_shared<TransformPhase>(context, shards, weights, [this] { return make_kernels(); });
}

}  // namespace zerocore::detail
