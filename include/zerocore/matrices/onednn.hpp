// Matrix products on the host, by oneDNN.
#pragma once

#include <algorithm>
#include <cstdint>
#include <oneapi/dnnl/dnnl.hpp>
#include <vector>

#include <zerocore/binding/matrix_phase.hpp>
#include <zerocore/errors.hpp>

#if defined(_OPENMP)
#include <omp.h>
#endif

namespace zerocore::detail {

/// The host's matrices are fp32. Where the processor multiplies bf16, factors that may be rounded are.
template <>
class Products<void> {
 public:
  explicit Products(void*) {}

  void multiply(const Gemm& gemm, int threads) {
    const ThreadLimit limit(threads);
    const bool rounding = gemm.may_round && gemm.alpha != 0 && (dnnl_get_effective_cpu_isa() & bf16_isa) == bf16_isa;
    try {
      for (std::int64_t i = 0; i < gemm.out.count; ++i)
        rounding ? multiply_in_bf16(gemm, i) : multiply_in_fp32(gemm, i);
    } catch (const dnnl::error& error) {
      fail<Error>("oneDNN failed with status ", static_cast<int>(error.status), ": ", error.what());
    }
  }

 private:
  using Array = dnnl::memory;
  static constexpr int bf16_isa = dnnl_cpu_isa_avx512_core_bf16;

  /// oneDNN takes as many threads as the calling thread's OpenMP setting allows.
  struct ThreadLimit {
#if defined(_OPENMP)
    int usual = omp_get_max_threads();
    explicit ThreadLimit(int threads) { omp_set_num_threads(threads); }
    ~ThreadLimit() { omp_set_num_threads(usual); }
#else
    explicit ThreadLimit(int) {}
#endif
  };

  static float* at(const MatrixBatch& batch, std::int64_t i) {
    return reinterpret_cast<float*>(batch.data) + i * batch.stride();
  }

  static void multiply_in_fp32(const Gemm& gemm, std::int64_t i) {
    dnnl::error::wrap_c_api(dnnl_sgemm(gemm.transpose_a ? 'T' : 'N', gemm.transpose_b ? 'T' : 'N', gemm.out.rows,
                                       gemm.out.columns, gemm.depth(), gemm.alpha, at(gemm.a, i), gemm.a.columns,
                                       at(gemm.b, i), gemm.b.columns, gemm.beta, at(gemm.out, i), gemm.out.columns),
                            "dnnl_sgemm");
  }

  Array view(const MatrixBatch& batch, bool transposed, Array::data_type type, void* data) const {
    const Array::dims extents =
        transposed ? Array::dims{batch.columns, batch.rows} : Array::dims{batch.rows, batch.columns};
    return {{extents, type, transposed ? Array::format_tag::ba : Array::format_tag::ab}, engine_, data};
  }

  Array rounded(const MatrixBatch& batch, std::int64_t i, bool transposed, std::vector<std::uint16_t>& room) {
    room.resize(std::max(room.size(), to_size(batch.stride())));
    Array from = view(batch, transposed, Array::data_type::f32, at(batch, i));
    Array to = view(batch, transposed, Array::data_type::bf16, room.data());
    dnnl::reorder(from, to).execute(stream_, from, to);
    return to;
  }

  void multiply_in_bf16(const Gemm& gemm, std::int64_t i) {
    const Array a = rounded(gemm.a, i, gemm.transpose_a, a_), b = rounded(gemm.b, i, gemm.transpose_b, b_);
    float* const out = at(gemm.out, i);
    const auto size = to_size(gemm.out.rows * gemm.out.columns);
    // oneDNN 2 and 3 scale a product in different ways, so alpha is applied afterwards.
    const float beta = gemm.beta == 0 ? 0 : gemm.beta / gemm.alpha;
    dnnl::post_ops then;
    if (beta != 0) then.append_sum(beta);
    dnnl::primitive_attr attributes;
    attributes.set_post_ops(then);
    const Array product = view(gemm.out, false, Array::data_type::f32, out);
#if DNNL_VERSION_MAJOR < 3
    const dnnl::matmul::primitive_desc how({a.get_desc(), b.get_desc(), product.get_desc()}, attributes, engine_);
#else
    const dnnl::matmul::primitive_desc how(engine_, a.get_desc(), b.get_desc(), product.get_desc(), attributes);
#endif
    dnnl::matmul(how).execute(stream_, {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, product}});
    stream_.wait();
    for (std::size_t k = 0; gemm.alpha != 1 && k < size; ++k) out[k] *= gemm.alpha;
  }

  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  std::vector<std::uint16_t> a_, b_;
};

}  // namespace zerocore::detail
