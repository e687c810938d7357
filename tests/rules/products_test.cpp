// Muon's transform of one matrix, in each arithmetic, with symmetric products that are cut into small blocks.
#include <zerocore/engine/step/matrix_work.hpp>

#include "rules/on_host.hpp"

namespace rules {
namespace {

using zc::detail::DataType;
using zc::detail::Gemm;

/// oneDNN, and for a processor that lacks bf16, that type's products by their definition.
struct SmallBlocks : zc::detail::Products<void> {
  static constexpr std::int64_t least_block = 16;
  static inline std::int64_t multiplications = 0;
  static inline bool by_general_primitive = false;

  using Products::Products;

  static bool has_bf16() { return true; }

  void multiply(const Gemm& gemm, int threads) {
    multiplications += gemm.rows * gemm.columns * gemm.depth;
    if (gemm.type == DataType::f32 && by_general_primitive) return multiply_in(dnnl::memory::data_type::f32, gemm, 0);
    if (gemm.type == DataType::f32 || Products::has_bf16()) return Products::multiply(gemm, threads);
    const auto at = [](const Gemm::Operand& of, std::int64_t row, std::int64_t column) -> zc::bf16& {
      return reinterpret_cast<zc::bf16*>(of.data)[row * of.row_step() + column * of.column_step()];
    };
    for (std::int64_t i = 0; i < gemm.rows * gemm.columns; ++i) {
      const std::int64_t row = i / gemm.columns, column = i % gemm.columns;
      float sum = 0;
      for (std::int64_t k = 0; k < gemm.depth; ++k) sum += float(at(gemm.a, row, k)) * float(at(gemm.b, k, column));
      zc::bf16& out = at(gemm.out, row, column);
      out = zc::bf16(gemm.alpha * sum + (gemm.beta == 0 ? 0 : gemm.beta * float(out)));
    }
  }
};

Matrix transformed(const zc::Muon::Hyper& hyper, Matrix x, bool in_bf16) {
  using namespace zc::detail;
  const auto buffer_of = [](auto* data) { return Buffer(new Allocation{reinterpret_cast<std::byte*>(data)}); };
  const MatrixBatch shape{nullptr, static_cast<std::int64_t>(x.rows), static_cast<std::int64_t>(x.columns), 1};
  Values values(to_size(shape.stride())), scratch(3 * values.size(), std::nanf(""));
  std::ranges::transform(x.values, values.begin(), [](double value) { return static_cast<float>(value); });
  GradientStats stats;
  Streams streams(nullptr, HostLoops(zc::available_instruction_sets().back(), 1), {});
  BoundMatrixKernels<void, SmallBlocks> kernels(nullptr);
  const StreamMatrixWork::Buffers buffers{buffer_of(values.data()), buffer_of(scratch.data()), buffer_of(&stats)};
  StreamMatrixWork work(streams, kernels, buffers, DataType::f32,
                        {buffers.matrices->data, shape.rows, shape.columns, 1}, zc::Muon::scratch_count, in_bf16);
  work.finish(zc::Muon::transform(hyper, work, work.given()));
  const double rate = std::sqrt(std::max(1.0, static_cast<double>(x.rows) / static_cast<double>(x.columns)));
  for (std::size_t i = 0; i < x.values.size(); ++i) x.values[i] = double{values[i]} / rate;
  return x;
}

Matrix noise(std::size_t rows, std::size_t columns, std::uint64_t seed = 1) {
  Matrix x{rows, columns};
  for (std::size_t i = 0; i < x.values.size(); ++i) x.values[i] = Problem::noise(seed, i);
  return x;
}

double distance(Matrix found, const Matrix& expected) {
  for (std::size_t i = 0; i < found.values.size(); ++i) found.values[i] -= expected.values[i];
  return norm_of(found.values) / norm_of(expected.values);
}

TEST_CASE(
    "wide, tall and nearly square matrices follow the reference in fp32 and bf16, under both sets of coefficients") {
  for (const Matrix& x : {noise(35, 90), noise(80, 33), noise(37, 48)}) {
    for (const bool polar_express : {false, true}) {
      const zc::Muon::Hyper hyper{.polar_express = polar_express};
      const Matrix expected = orthogonalised(hyper, x);
      for (const bool general : {true, false}) {
        SmallBlocks::by_general_primitive = general;
        CHECK(distance(transformed(hyper, x, false), expected) < 1e-4);
      }
      const double rounded = distance(transformed(hyper, x, true), expected);
      CHECK(rounded < 0.04);
      CHECK(rounded > 1e-3);
    }
  }
  for (const int steps : {1, 3, 9}) {
    const zc::Muon::Hyper hyper{.ns_steps = steps, .polar_express = true};
    CHECK(distance(transformed(hyper, noise(12, 40), false), orthogonalised(hyper, noise(12, 40))) < 1e-4);
  }
}

TEST_CASE("the result is finite and bounded for a matrix of rank 1, of condition 1e6, and of zeros") {
  Matrix graded{32, 32};
  for (std::size_t i = 0; i < 32; ++i) graded.values[i * 33] = std::pow(1e-6, static_cast<double>(i) / 31);
  const auto orthogonal = [](const Matrix& x) {
    return orthogonalised(zc::Muon::Hyper{.ns_steps = 12, .polar_express = true}, x);
  };
  const Matrix ill = orthogonal(noise(32, 32, 2)) * graded * orthogonal(noise(32, 70, 3));
  for (const Matrix& x : {noise(32, 1) * noise(1, 70, 4), ill, Matrix{32, 70}}) {
    for (int choice = 0; choice < 4; ++choice) {
      const Matrix result = transformed({.polar_express = choice / 2 == 1}, x, choice % 2 == 1);
      // The largest singular value, from above: the Frobenius norm of the Gram matrix's 32nd power.
      Matrix power = result * result.transposed();
      for (int squaring = 0; squaring < 5; ++squaring) power = power * power;
      CHECK_MESSAGE(std::pow(norm_of(power.values), 1.0 / 64) <= (norm_of(x.values) > 0 ? 1.25 : 0), choice);
    }
  }
}

TEST_CASE("a wide matrix takes under half of the plain iteration's multiplications, and a square one three quarters") {
  const auto share = [](std::size_t rows, std::size_t columns) {
    SmallBlocks::multiplications = 0;
    transformed({}, noise(rows, columns), false);
    return static_cast<double>(SmallBlocks::multiplications) /
           static_cast<double>(5 * rows * rows * (2 * columns + rows));
  };
  CHECK(share(128, 512) < 0.46);
  CHECK(share(128, 128) < 0.75);
}

}  // namespace
}  // namespace rules
