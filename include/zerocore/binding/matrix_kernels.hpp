// What a MatrixRule's `transform` runs on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <vector>

#include <zerocore/binding/kernel_batch.hpp>
#include <zerocore/kernels/gradient_kernels.hpp>
#include <zerocore/kernels/matrix_kernels.hpp>
#include <zerocore/matrices/products.hpp>

namespace zerocore::detail {

/// Statistics go in the matrices' memory.
class MatrixKernels {
 public:
  virtual ~MatrixKernels() = default;
  [[nodiscard]] virtual bool has_bf16() const = 0;
  /// See MatrixWork::Product.
  virtual void multiply(Launch launch, const Gemm& gemm, bool symmetric, float diagonal) = 0;
  /// `stats` has room for each matrix's.
  virtual void normalize(Launch launch, DataType type, const MatrixBatch& batch, double norm, double eps,
                         GradientStats* stats) = 0;
  /// `stats` has room for each row's, and for each matrix's twice.
  virtual void normalize_rows(Launch launch, DataType type, const MatrixBatch& batch, const MatrixWork::RowScaling& how,
                              float* moments, GradientStats* stats) = 0;
  /// From the other of fp32 and bf16. Only the host is asked.
  virtual void convert(Launch launch, DataType type, std::byte* to, const std::byte* from, std::int64_t size) = 0;
  /// See Rearrange. The batch's matrices lie side by side in the whole, from `first` on.
  virtual void rearrange(Launch launch, DataType type, const MatrixBatch& batch, std::byte* arrived,
                         const ByParts& stretch, std::int64_t first, std::int64_t pitch, bool back) = 0;
};

/// `Gpu` is the accelerator that runs them, or void for the host.
template <class Gpu, class Library = Products<Gpu>>
class BoundMatrixKernels final : public MatrixKernels {
 public:
  explicit BoundMatrixKernels(Gpu* gpu) : gpu_(gpu), products_(gpu) {}

  [[nodiscard]] bool has_bf16() const override { return products_.has_bf16(); }

  void multiply(Launch launch, const Gemm& gemm, bool symmetric, float diagonal) override {
    symmetric ? multiply_symmetric(launch, gemm) : products_.multiply(gemm, launch.loops.threads());
    if (diagonal == 0) return;
    with_type(gemm.type, gemm.out.data, [&]<class T>(T* out) {
      for_elements(launch, AddToDiagonal<T>{out, gemm.rows, diagonal},
                   rows_of(gemm.count, {0, gemm.rows}, gemm.out.stride));
    });
  }

  void normalize(Launch launch, DataType type, const MatrixBatch& batch, double norm, double eps,
                 GradientStats* stats) override {
    with_type(type, batch.data, [&](auto* data) { normalize(launch, data, batch, norm, eps, stats, nullptr); });
  }

  void normalize_rows(Launch launch, DataType type, const MatrixBatch& batch, const MatrixWork::RowScaling& how,
                      float* moments, GradientStats* stats) override {
    GradientStats* const before = stats + batch.count * batch.rows;
    std::vector<Row> lines;
    lines.reserve(to_size(batch.count * batch.rows));
    for (std::int64_t i = 0; i < batch.count * batch.rows; ++i)
      lines.push_back({i / batch.rows * batch.stride() + i % batch.rows * batch.columns, batch.columns});
    with_type(type, batch.data, [&]<class T>(T* data) {
      measure(launch, data, rows_of(batch), before);
      measure(launch, data, lines, stats);
      for_elements(launch, AdvanceRowMoments{moments, stats, static_cast<double>(batch.columns), how.decay},
                   {{0, std::ssize(lines)}});
      for_elements(launch, DivideRows<T>{data, moments, batch.columns, static_cast<float>(how.eps)},
                   rows_of(batch, 0, batch.rows));
      normalize(launch, data, batch, how.scale, 0, before + batch.count, before);
    });
  }

  void convert([[maybe_unused]] Launch launch, [[maybe_unused]] DataType type, [[maybe_unused]] std::byte* to,
               [[maybe_unused]] const std::byte* from, [[maybe_unused]] std::int64_t size) override {
    if constexpr (std::is_void_v<Gpu>) {
      with_type(type, to, [&]<class To>(To* values) {
        using From = std::conditional_t<std::is_same_v<To, float>, bf16, float>;
        run(launch, ConvertKernel<From, To>{reinterpret_cast<const From*>(from), values}, {{0, size}});
      });
    }
  }

  void rearrange(Launch launch, DataType type, const MatrixBatch& batch, std::byte* arrived, const ByParts& stretch,
                 std::int64_t first, std::int64_t pitch, bool back) override {
    with_type(type, batch.data, [&]<class T>(T* data) {
      for_elements(launch, Rearrange<T>{data, reinterpret_cast<T*>(arrived), stretch, batch.columns, pitch, back},
                   rows_of(batch, first, batch.columns));
    });
  }

 private:
  template <class Work>
  static void with_type(DataType type, std::byte* data, const Work& work) {
    type == DataType::bf16 ? work(reinterpret_cast<bf16*>(data)) : work(reinterpret_cast<float*>(data));
  }

  /// `count` rows, whose offsets and sources rise in steps.
  static std::vector<Row> rows_of(std::int64_t count, const Row& first, std::int64_t step,
                                  std::int64_t source_step = 0) {
    std::vector<Row> rows;
    rows.reserve(to_size(count));
    for (std::int64_t i = 0; i < count; ++i)
      rows.push_back({first.offset + i * step, first.size, first.source + i * source_step});
    return rows;
  }
  static std::vector<Row> rows_of(const MatrixBatch& batch, std::int64_t source = 0, std::int64_t source_step = 0) {
    return rows_of(batch.count, {0, batch.rows * batch.columns, source}, batch.stride(), source_step);
  }

  /// Of the four blocks, two are symmetric again and one is the mirror image of another. The libraries have no such
  /// product for bf16, or for two different factors.
  void multiply_symmetric(Launch launch, const Gemm& gemm) {  // NOLINT(misc-no-recursion): it halves the side
    constexpr std::int64_t multiple = MirrorKernel<float>::alignment;
    const std::int64_t side = gemm.out.pitch, first = round_up(gemm.rows / 2, multiple), rest = gemm.rows - first;
    if (gemm.rows < 2 * Library::least_block || (!std::is_void_v<Gpu> && side % multiple != 0))
      return products_.multiply(gemm, launch.loops.threads());
    multiply_symmetric(launch, gemm.block(0, 0, first, first));
    multiply_symmetric(launch, gemm.block(first, first, rest, rest));
    products_.multiply(gemm.block(0, first, first, rest), launch.loops.threads());
    with_type(gemm.type, gemm.out.data, [&]<class T>(T* out) {
      run(launch, MirrorKernel<T>{out, side, rest},
          rows_of(gemm.count, {first * side, first * rest, first}, gemm.out.stride, gemm.out.stride));
    });
  }

  template <class T>
  void normalize(Launch launch, T* data, const MatrixBatch& batch, double norm, double eps, GradientStats* stats,
                 const GradientStats* like) {
    const std::vector<Row> matrices = rows_of(batch);
    measure(launch, data, matrices, stats);
    std::vector<typename NormalizeKernel<T>::Row> scaled;
    scaled.reserve(matrices.size());
    for (const Row& row : matrices) scaled.push_back({row.offset, row.size, stats++, like != nullptr ? like++ : like});
    run(launch, NormalizeKernel<T>{data, norm, eps}, scaled);
  }

  template <class T>
  void measure(Launch launch, const T* data, const std::vector<Row>& rows, GradientStats* stats) {
    run_kernel<true>(gpu_, launch, AddKernel<T>{data, nullptr, false, false}, rows, stats);
  }

  template <class Work>
  void for_elements(Launch launch, const Work& work, const std::vector<Row>& rows) {
    run(launch, ElementKernel<Work>{work}, rows);
  }

  template <class Kernel>
  void run(Launch launch, const Kernel& kernel, const std::vector<typename Kernel::Row>& rows) {
    run_kernel<false>(gpu_, launch, kernel, rows);
  }

  Gpu* gpu_;
  Library products_;
};

}  // namespace zerocore::detail
