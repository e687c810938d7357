// What a MatrixRule's `transform` runs on.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include <zerocore/binding/kernel_batch.hpp>
#include <zerocore/kernels/gradient_kernels.hpp>
#include <zerocore/kernels/rule_kernels.hpp>
#include <zerocore/matrices/products.hpp>

namespace zerocore::detail {

class MatrixKernels {
 public:
  virtual ~MatrixKernels() = default;
  virtual void multiply(Launch launch, const Gemm& gemm) = 0;
  /// `stats` has room for each matrix's, in the same memory.
  virtual void normalize(Launch launch, DataType type, const MatrixBatch& batch, double norm, double eps,
                         GradientStats* stats) = 0;
};

/// `Gpu` is the accelerator that runs them, or void for the host.
template <class Gpu>
class BoundMatrixKernels final : public MatrixKernels {
 public:
  explicit BoundMatrixKernels(Gpu* gpu) : gpu_(gpu), products_(gpu) {}

  void multiply(Launch launch, const Gemm& gemm) override { products_.multiply(gemm, launch.loops.threads()); }

  void normalize(Launch launch, [[maybe_unused]] DataType type, const MatrixBatch& batch, double norm, double eps,
                 GradientStats* stats) override {
    if constexpr (!std::is_void_v<Gpu>) {
      if (type == DataType::bf16) return normalize(launch, batch, NormalizeKernel<bf16>{nullptr, norm, eps}, stats);
    }
    normalize(launch, batch, NormalizeKernel<float>{nullptr, norm, eps}, stats);
  }

 private:
  template <class T>
  void normalize(Launch launch, const MatrixBatch& batch, NormalizeKernel<T> kernel, GradientStats* stats) {
    kernel.matrices = reinterpret_cast<T*>(batch.data);
    std::vector<Row> measured;
    std::vector<typename NormalizeKernel<T>::Row> scaled;
    for (std::int64_t i = 0; i < batch.count; ++i) {
      measured.push_back({i * batch.stride(), batch.rows * batch.columns});
      scaled.push_back({i * batch.stride(), batch.rows * batch.columns, stats + i});
    }
    KernelBatch<Gpu, AddKernel<T>, true> measuring(gpu_, launch);
    measuring.add({kernel.matrices, nullptr, false, false}, measured, stats);
    measuring.finish();
    KernelBatch<Gpu, NormalizeKernel<T>, false> scaling(gpu_, launch);
    scaling.add(kernel, scaled);
    scaling.finish();
  }

  Gpu* gpu_;
  Products<Gpu> products_;
};

}  // namespace zerocore::detail
