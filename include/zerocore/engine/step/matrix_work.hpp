#pragma once

#include <cstdint>
#include <utility>

#include <zerocore/binding/matrix_kernels.hpp>
#include <zerocore/engine/memory/streams.hpp>
#include <zerocore/function_ref.hpp>

namespace zerocore::detail {

/// Checks what a rule asks for one batch, and queues it where the model computes.
class StreamMatrixWork final : public MatrixWork {
 public:
  struct Buffers {
    Buffer matrices;  ///< Holds the batch.
    Buffer scratch;   ///< Has room for `scratch_count` such batches.
    Buffer stats;     ///< Has room for a GradientStats for each matrix.
  };

  StreamMatrixWork(Streams& streams, MatrixKernels& kernels, Buffers buffers, DataType type, const MatrixBatch& batch,
                   int scratch_count, bool may_round = false)
      : streams_(streams),
        kernels_(kernels),
        buffers_(std::move(buffers)),
        type_(type),
        given_(batch, false),
        scratch_count_(scratch_count),
        may_round_(may_round) {}

  [[nodiscard]] const Matrices& given() const { return given_; }

  /// Leaves the rule's result in the place of what it was given.
  void finish(const Matrices& result) { copy(given_, result, "returned"); }

  Matrices scratch(std::int64_t rows, std::int64_t columns) override {
    if (taken_ == scratch_count_) refuse("calls scratch() more often than its scratch_count, ", scratch_count_);
    if (rows < 1 || columns < 1 || rows > given_.rows() * given_.columns() / columns) {
      refuse("asks for a scratch matrix of ", rows, " x ", columns, ", which is empty or larger than the ",
             shape_of(given_), " that it was given");
    }
    return {{buffers_.scratch->data + taken_++ * bytes(given_), rows, columns, given_.stored_.count}, false};
  }

  void multiply(const Matrices& out, const Matrices& a, const Matrices& b, const Product& product) override {
    if (a.columns() != b.rows() || out.rows() != a.rows() || out.columns() != b.columns() || out.transposed_) {
      refuse("multiplies ", shape_of(a), " by ", shape_of(b), " into ", shape_of(out));
    }
    if (out.stored_.data == a.stored_.data || out.stored_.data == b.stored_.data)
      refuse("writes a product over one of its factors");
    if (product.addend) copy(out, *product.addend, "gave as an addend");
    const Gemm gemm{type_,
                    out.stored_,
                    a.stored_,
                    b.stored_,
                    a.transposed_,
                    b.transposed_,
                    static_cast<float>(product.scale),
                    static_cast<float>(product.addend ? product.addend_scale : 0),
                    may_round_};
    submit([&](Launch launch) { kernels_.multiply(launch, gemm); });
  }

  void normalize(const Matrices& matrices, double norm, double eps) override {
    auto* const stats = reinterpret_cast<GradientStats*>(buffers_.stats->data);
    submit([&](Launch launch) { kernels_.normalize(launch, type_, matrices.stored_, norm, eps, stats); });
  }

 private:
  template <class... Cause>
  [[noreturn]] static void refuse(const Cause&... cause) {
    fail<UsageError>("the update rule's transform() ", cause...);
  }

  static std::string shape_of(const Matrices& matrices) {
    return text(matrices.rows(), " x ", matrices.columns(), matrices.transposed_ ? " (a transposed view)" : "");
  }

  [[nodiscard]] std::int64_t bytes(const Matrices& matrices) const {
    return matrices.stored_.count * matrices.stored_.stride() * bytes_of(type_);
  }

  [[nodiscard]] Place place_of(const Matrices& matrices) const {
    const Buffer& buffer = matrices.stored_.data == given_.stored_.data ? buffers_.matrices : buffers_.scratch;
    return {buffer, matrices.stored_.data - buffer->data};
  }

  void copy(const Matrices& to, const Matrices& from, const char* role) {
    if (from.transposed_ || from.rows() != to.rows() || from.columns() != to.columns())
      refuse(role, " a matrix of ", shape_of(from), ", in place of a plain one of ", shape_of(to));
    if (to.stored_.data != from.stored_.data)
      streams_.copy(place_of(to), place_of(from), bytes(to), StreamRole::compute);
  }

  void submit(FunctionRef<void(Launch)> work) {
    streams_.submit(StreamRole::compute, {buffers_.matrices.get(), buffers_.scratch.get(), buffers_.stats.get()}, work);
  }

  Streams& streams_;
  MatrixKernels& kernels_;
  Buffers buffers_;
  DataType type_;
  Matrices given_;
  int scratch_count_;
  bool may_round_;
  int taken_ = 0;
};

}  // namespace zerocore::detail
