#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>

#include <zerocore/update/update_rule.hpp>

namespace zerocore {
namespace detail {

/// Row-major matrices of one shape. Each starts at a multiple of `element_alignment`.
struct MatrixBatch {
  std::byte* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t count = 0;

  [[nodiscard]] std::int64_t stride() const { return round_up(rows * columns, element_alignment); }
};

class StreamMatrixWork;

}  // namespace detail

/// A view of a batch of matrices of one shape, in the memory that the model computes in. Every operation works on each
/// of them in turn, so a rule is written as if for one matrix.
class Matrices {
 public:
  [[nodiscard]] std::int64_t rows() const { return transposed_ ? stored_.columns : stored_.rows; }
  [[nodiscard]] std::int64_t columns() const { return transposed_ ? stored_.rows : stored_.columns; }

  /// For a factor of a product. Nothing is moved.
  [[nodiscard]] Matrices transposed() const { return {stored_, !transposed_}; }

 private:
  friend detail::StreamMatrixWork;

  Matrices(const detail::MatrixBatch& stored, bool transposed) : stored_(stored), transposed_(transposed) {}

  detail::MatrixBatch stored_;
  bool transposed_;
};

/// What a MatrixRule can do to matrices. They are bf16, with sums in fp32, on a processor that multiplies that type,
/// and otherwise fp32. See Options::fp32_matrices.
class MatrixWork {
 public:
  struct Product {
    double scale = 1;
    std::optional<Matrices> addend{};
    double addend_scale = 1;
    bool symmetric = false;  ///< A promise that the result is, so only about half of it need be computed.
    double diagonal = 0;     ///< It is added to that of a square result.
  };

  struct RowScaling {
    double decay;
    double eps;
    double scale = 1;
  };

  virtual ~MatrixWork() = default;

  [[nodiscard]] virtual bool in_fp32() const = 0;

  /// Room for a result, until the rule returns. It may have no more elements than the matrix that the rule was given.
  [[nodiscard]] virtual Matrices scratch(std::int64_t rows, std::int64_t columns) = 0;

  /// `out = scale * a * b + addend_scale * addend`. `out` may be the addend, but not a factor.
  virtual void multiply(const Matrices& out, const Matrices& a, const Matrices& b, const Product& product) = 0;

  /// Multiplies a matrix by `norm / max(eps, its Frobenius norm)`. A matrix of zeros stays so.
  virtual void normalize(const Matrices& matrices, double norm, double eps) = 0;

  /// Moves the rule's `row_moment` towards each row's mean square, by `1 - decay`, and divides the row by the root of
  /// that plus `eps`. The matrix then gets `scale` times its former Frobenius norm. It must have the given one's shape.
  virtual void normalize_rows(const Matrices& matrices, const RowScaling& how) = 0;
};

/// A rule that works on each matrix as a whole, as Muon does. It has an UpdateRule's `Hyper`, `moments` and `prepare`,
/// and:
/// - `template <class V> ZEROCORE_KERNEL static V direction(const Coefficients&, UpdateBlock<V, N>&)`, which advances
///   the moments and returns the elements of the matrix;
/// - `Matrices transform(const Hyper&, MatrixWork&, Matrices)`, which returns a result of the same shape;
/// - `static constexpr int scratch_count`: all that `transform` asks of `scratch` fits in this many matrices of the
///   given size, if each is rounded up to 128 elements;
/// - if it calls `normalize_rows`, `static constexpr Moment row_moment`, which has one value for each row;
/// - `template <class V> ZEROCORE_KERNEL static void apply(const Coefficients&, UpdateBlock<V, N>&, const V& result)`.
///
/// The library first runs `direction` only to build the matrices, and stores nothing. One rank transforms each. It then
/// runs `direction` and `apply` on each block, and stores the result.
template <class U>
concept MatrixRule = detail::PreparesSteps<U> &&
    requires(const U& rule, const typename U::Hyper& hyper, typename U::Coefficients coefficients, MatrixWork& work,
             const Matrices& matrices, UpdateBlock<detail::ProbeLanes, U::moments.size()>& block) {
  requires U::scratch_count >= 0;
  { U::direction(coefficients, block) } -> std::same_as<detail::ProbeLanes>;
  { rule.transform(hyper, work, matrices) } -> std::same_as<Matrices>;
  U::apply(coefficients, block, block.gradient);
};

}  // namespace zerocore
