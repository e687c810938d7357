// Brings the code for whole matrices into a program that has a MatrixRule.
#pragma once

#include <memory>

#include <zerocore/binding/arithmetic.hpp>
#include <zerocore/binding/matrix_kernels.hpp>
#include <zerocore/layout/formats.hpp>

namespace zerocore::detail {

ZEROCORE_DETAIL_CORE MatrixNeeds plan_matrices(const MatrixSettings& settings);

template <class Rule>
struct MatrixPlanning {
  static constexpr MatrixPlanner plan = plan_matrices;
};

class TransformPhaseFactory : public MatrixPhaseFactory {
 public:
  std::shared_ptr<MatrixPhase> make(Context& context, Shards& shards, WeightFlow& weights) override;
  /// Called only for a model that has matrices under a MatrixRule.
  virtual std::unique_ptr<MatrixKernels> make_kernels() = 0;
};

template <class Gpu>
class BoundMatrixPhaseFactory final : public TransformPhaseFactory {
 public:
  explicit BoundMatrixPhaseFactory(Gpu* gpu) : gpu_(gpu) {}

  std::unique_ptr<MatrixKernels> make_kernels() override { return std::make_unique<BoundMatrixKernels<Gpu>>(gpu_); }

 private:
  Gpu* gpu_;
};

}  // namespace zerocore::detail

#if defined(ZEROCORE_DETAIL_DEFINES_CORE)
#include <zerocore/binding/matrix_phase.ipp>
#endif
