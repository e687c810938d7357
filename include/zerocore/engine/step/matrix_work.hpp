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
    Buffer matrices;      ///< Holds the batch.
    Buffer scratch;       ///< Has room for `scratch_count` such batches.
    Buffer stats;         ///< See MatrixKernels.
    Place row_moments{};  ///< The batch's, if the rule has any.
  };

  /// With `may_round`, fp32 matrices are worked on as bf16 if the processor multiplies that.
  StreamMatrixWork(Streams& streams, MatrixKernels& kernels, Buffers buffers, DataType type, const MatrixBatch& batch,
                   int scratch_count, bool may_round = false)
      : streams_(streams),
        kernels_(kernels),
        buffers_(std::move(buffers)),
        type_(type),
        home_(batch, false),
        given_(home_),
        scratch_count_(scratch_count),
        next_(buffers_.scratch->data) {
    if (type == DataType::f32 && may_round && scratch_count > 0 && kernels.has_bf16()) {
      type_ = DataType::bf16;  // which leaves half of the scratch free
      given_.stored_.data = next_;
      next_ += bytes(given_);
      convert(given_, home_, DataType::bf16);
    }
    end_ = next_ + scratch_count * bytes(given_);
  }

  [[nodiscard]] const Matrices& given() const { return given_; }
  [[nodiscard]] bool in_fp32() const override { return type_ == DataType::f32; }

  /// Leaves the rule's result in the place of the batch.
  void finish(const Matrices& result) {
    if (given_.stored_.data == home_.stored_.data) return copy(home_, result, "returned");
    require_like(home_, result, "returned");
    convert(home_, result, DataType::f32);
  }

  Matrices scratch(std::int64_t rows, std::int64_t columns) override {
    if (rows < 1 || columns < 1 || rows > given_.rows() * given_.columns() / columns) {
      refuse("asks for a scratch matrix of ", rows, " x ", columns, ", which is empty or larger than the ",
             shape_of(given_), " that it was given");
    }
    const Matrices room({next_, rows, columns, given_.stored_.count}, false);
    if (bytes(room) > end_ - next_) refuse("asks for more scratch than its scratch_count, ", scratch_count_);
    next_ += bytes(room);
    return room;
  }

  void multiply(const Matrices& out, const Matrices& a, const Matrices& b, const Product& product) override {
    if (a.columns() != b.rows() || out.rows() != a.rows() || out.columns() != b.columns() || out.transposed_) {
      refuse("multiplies ", shape_of(a), " by ", shape_of(b), " into ", shape_of(out));
    }
    if (out.stored_.data == a.stored_.data || out.stored_.data == b.stored_.data)
      refuse("writes a product over one of its factors");
    if ((product.symmetric || product.diagonal != 0) && out.rows() != out.columns())
      refuse("calls a product of ", shape_of(out), " symmetric, or adds to its diagonal");
    if (product.addend) copy(out, *product.addend, "gave as an addend");
    const auto operand = [](const Matrices& matrices) {
      return Gemm::Operand{matrices.stored_.data, matrices.stored_.columns, matrices.stored_.stride(),
                           matrices.transposed_};
    };
    const Gemm gemm{type_,
                    out.rows(),
                    out.columns(),
                    a.columns(),
                    out.stored_.count,
                    operand(out),
                    operand(a),
                    operand(b),
                    static_cast<float>(product.scale),
                    static_cast<float>(product.addend ? product.addend_scale : 0)};
    submit([&](Launch launch) {
      kernels_.multiply(launch, gemm, product.symmetric, static_cast<float>(product.diagonal));
    });
  }

  void normalize(const Matrices& matrices, double norm, double eps) override {
    submit([&](Launch launch) { kernels_.normalize(launch, type_, matrices.stored_, norm, eps, stats()); });
  }

  void normalize_rows(const Matrices& matrices, const RowScaling& how) override {
    if (!buffers_.row_moments.buffer) refuse("calls normalize_rows(), but the rule has no row_moment");
    require_like(given_, matrices, "gave normalize_rows()");
    auto* const moments = reinterpret_cast<float*>(buffers_.row_moments.data());
    submit([&](Launch launch) { kernels_.normalize_rows(launch, type_, matrices.stored_, how, moments, stats()); });
  }

 private:
  [[nodiscard]] GradientStats* stats() const { return reinterpret_cast<GradientStats*>(buffers_.stats->data); }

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
    const Buffer& buffer = matrices.stored_.data == home_.stored_.data ? buffers_.matrices : buffers_.scratch;
    return {buffer, matrices.stored_.data - buffer->data};
  }

  static void require_like(const Matrices& to, const Matrices& from, const char* role) {
    if (from.transposed_ || from.rows() != to.rows() || from.columns() != to.columns())
      refuse(role, " a matrix of ", shape_of(from), ", in place of a plain one of ", shape_of(to));
  }

  void convert(const Matrices& to, const Matrices& from, DataType type) {
    submit([&](Launch launch) {
      kernels_.convert(launch, type, to.stored_.data, from.stored_.data, to.stored_.count * to.stored_.stride());
    });
  }

  void copy(const Matrices& to, const Matrices& from, const char* role) {
    require_like(to, from, role);
    if (to.stored_.data != from.stored_.data)
      streams_.copy(place_of(to), place_of(from), bytes(to), StreamRole::compute);
  }

  void submit(FunctionRef<void(Launch)> work) {
    streams_.submit(
        StreamRole::compute,
        {buffers_.matrices.get(), buffers_.scratch.get(), buffers_.stats.get(), buffers_.row_moments.buffer.get()},
        work);
  }

  Streams& streams_;
  MatrixKernels& kernels_;
  Buffers buffers_;
  DataType type_;
  Matrices home_;
  Matrices given_;
  int scratch_count_;
  std::byte* next_;  ///< The scratch that is left.
  std::byte* end_;
};

}  // namespace zerocore::detail
