#pragma once

#include <zerocore/numeric/half.hpp>
#include <zerocore/update/matrix_rule.hpp>

namespace zerocore::detail {

/// `out = alpha * a * b + beta * out`, for each matrix of the batches. With a `beta` of 0, `out` is not read.
struct Gemm {
  DataType type;
  MatrixBatch out;
  MatrixBatch a;
  MatrixBatch b;
  bool transpose_a;
  bool transpose_b;
  float alpha;
  float beta;
  bool may_round = false;  ///< Factors in fp32 may be multiplied as bf16.

  /// The length of each sum.
  [[nodiscard]] std::int64_t depth() const { return transpose_a ? a.rows : a.columns; }
};

/// The library that multiplies matrices on `Gpu`, or on the host for void. It is constructed from a `Gpu*`, and has
/// `void multiply(const Gemm&, int host_threads)`. A GPU's work goes on the model's stream.
template <class Gpu>
class Products;

}  // namespace zerocore::detail
