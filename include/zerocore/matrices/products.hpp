#pragma once

#include <cstddef>
#include <cstdint>

#include <zerocore/numeric/half.hpp>
#include <zerocore/update/matrix_rule.hpp>

namespace zerocore::detail {

/// `out = alpha * a * b + beta * out`, for each of `count` sets of matrices. With a `beta` of 0, `out` is not read.
struct Gemm {
  /// Row-major before it is transposed. Distances are in elements.
  struct Operand {
    std::byte* data;
    std::int64_t pitch;   ///< From one row to the next,
    std::int64_t stride;  ///< and from one matrix to the next.
    bool transposed = false;

    [[nodiscard]] std::int64_t row_step() const { return transposed ? 1 : pitch; }
    [[nodiscard]] std::int64_t column_step() const { return transposed ? pitch : 1; }
  };

  DataType type;
  std::int64_t rows, columns, depth, count;
  Operand out, a, b;
  float alpha, beta;

  [[nodiscard]] std::byte* matrix(const Operand& operand, std::int64_t index) const {
    return operand.data + index * operand.stride * bytes_of(type);
  }

  /// The product that gives one block of `out`.
  [[nodiscard]] Gemm block(std::int64_t row, std::int64_t column, std::int64_t height, std::int64_t width) const {
    Gemm part = *this;
    part.rows = height;
    part.columns = width;
    part.out.data += (row * out.pitch + column) * bytes_of(type);
    part.a.data += row * a.row_step() * bytes_of(type);
    part.b.data += column * b.column_step() * bytes_of(type);
    return part;
  }
};

/// The library that multiplies matrices on `Gpu`, or on the host for void. It is constructed from a `Gpu*`, and has:
/// - `void multiply(const Gemm&, int host_threads)`. A GPU's work goes on the model's stream;
/// - `bool has_bf16()`, which says whether it takes that type;
/// - `least_block`, the side below which cutting a symmetric product in blocks costs more than it saves.
template <class Gpu>
class Products;

}  // namespace zerocore::detail
