// Matrix products on the host, by oneDNN.
#pragma once

#include <cstdint>
#include <oneapi/dnnl/dnnl.hpp>

#include <zerocore/binding/matrix_phase.hpp>
#include <zerocore/errors.hpp>

#if defined(_OPENMP)
#include <omp.h>
#endif

namespace zerocore::detail {

template <>
class Products<void> {
 public:
  static constexpr std::int64_t least_block = 96;

  explicit Products(void*) {}

  [[nodiscard]] static bool has_bf16() {
    constexpr int needed = dnnl_cpu_isa_avx512_core_bf16;
    return (dnnl_get_effective_cpu_isa() & needed) == needed;
  }

  void multiply(const Gemm& gemm, int threads) {
    const ThreadLimit limit(threads);
    try {
      for (std::int64_t i = 0; i < gemm.count; ++i)
        gemm.type == DataType::f32 ? multiply_in_fp32(gemm, i) : multiply_in(Array::data_type::bf16, gemm, i);
    } catch (const dnnl::error& error) {
      fail<Error>("oneDNN failed with status ", static_cast<int>(error.status), ": ", error.what());
    }
  }

  /// By the primitive that takes any type.
  void multiply_in(dnnl::memory::data_type type, const Gemm& gemm, std::int64_t i) {
    const auto view = [&](const Gemm::Operand& operand, std::int64_t rows, std::int64_t columns) {
      return Array({{rows, columns}, type, Array::dims{operand.row_step(), operand.column_step()}}, engine_,
                   gemm.matrix(operand, i));
    };
    const Array a = view(gemm.a, gemm.rows, gemm.depth), b = view(gemm.b, gemm.depth, gemm.columns);
    const Array out = view(gemm.out, gemm.rows, gemm.columns);
    dnnl::post_ops then;
    dnnl::primitive_attr attributes;
#if DNNL_VERSION_MAJOR < 3
    if (gemm.alpha != 1) attributes.set_output_scales(0, {gemm.alpha});
#else
    if (gemm.alpha != 1) then.append_eltwise(dnnl::algorithm::eltwise_linear, gemm.alpha, 0);
#endif
    if (gemm.beta != 0) then.append_sum(gemm.beta);
    attributes.set_post_ops(then);
#if DNNL_VERSION_MAJOR < 3
    const dnnl::matmul::primitive_desc how({a.get_desc(), b.get_desc(), out.get_desc()}, attributes, engine_);
#else
    const dnnl::matmul::primitive_desc how(engine_, a.get_desc(), b.get_desc(), out.get_desc(), attributes);
#endif
    dnnl::matmul(how).execute(stream_, {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, out}});
    stream_.wait();
  }

 private:
  using Array = dnnl::memory;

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

  static void multiply_in_fp32(const Gemm& gemm, std::int64_t i) {
    const auto at = [&](const Gemm::Operand& operand) { return reinterpret_cast<float*>(gemm.matrix(operand, i)); };
    dnnl::error::wrap_c_api(dnnl_sgemm(gemm.a.transposed ? 'T' : 'N', gemm.b.transposed ? 'T' : 'N', gemm.rows,
                                       gemm.columns, gemm.depth, gemm.alpha, at(gemm.a), gemm.a.pitch, at(gemm.b),
                                       gemm.b.pitch, gemm.beta, at(gemm.out), gemm.out.pitch),
                            "dnnl_sgemm");
  }

  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
};

}  // namespace zerocore::detail
