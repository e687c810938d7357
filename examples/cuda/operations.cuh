// The model's arithmetic: matrix products from cuBLAS, and three small kernels.
#pragma once

#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <thrust/execution_policy.h>
#include <thrust/for_each.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/transform_reduce.h>

#include <cmath>
#include <memory>
#include <stdexcept>
#include <string>
#include <zerocore/zerocore.hpp>

namespace mlp {

using zerocore::bf16;

inline void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(result));
}

inline void check(cublasStatus_t result) {
  if (result != CUBLAS_STATUS_SUCCESS)
    throw std::runtime_error(std::string("cuBLAS: ") + cublasGetStatusString(result));
}

using Stream = std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)>;

inline Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0));
  return {stream, cudaStreamDestroy};
}

template <class T>
using DeviceArray = std::unique_ptr<T, cudaError_t (*)(void*)>;

template <class T>
DeviceArray<T> device_array(int count) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, sizeof(T) * static_cast<std::size_t>(count)));
  return {static_cast<T*>(memory), cudaFree};
}

/// A row-major matrix in device memory, or its transpose.
struct Matrix {
  const bf16* data;
  int rows, columns;
  bool transposed = false;

  [[nodiscard]] Matrix t() const { return {data, columns, rows, !transposed}; }
};

struct Square {
  ZEROCORE_KERNEL float operator()(bf16 value) const { return float(value) * float(value); }
};

struct Plus {
  ZEROCORE_KERNEL float operator()(float a, float b) const { return a + b; }
};

/// Queues the model's work on one stream.
class Gpu {
 public:
  explicit Gpu(cudaStream_t stream) : stream_(stream) {
    cublasHandle_t handle = nullptr;
    check(cublasCreate(&handle));
    blas_.reset(handle);
    check(cublasSetStream(handle, stream));
  }

  /// out = a b + keep * out, summed in fp32. cuBLAS is column-major, so it is asked for the transpose.
  void multiply(Matrix a, Matrix b, bf16* out, float keep = 0) const {
    const auto op = [](Matrix m) { return m.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    const auto stride = [](Matrix m) { return m.transposed ? m.rows : m.columns; };
    const float one = 1;
    check(cublasGemmEx(blas_.get(), op(b), op(a), b.columns, a.rows, a.columns, &one, b.data, CUDA_R_16BF, stride(b),
                       a.data, CUDA_R_16BF, stride(a), &keep, out, CUDA_R_16BF, b.columns, CUBLAS_COMPUTE_32F,
                       CUBLAS_GEMM_DEFAULT));
  }

  template <class Kernel>
  void for_each(int count, Kernel kernel) const {
    thrust::for_each_n(thrust::cuda::par_nosync.on(stream_), thrust::counting_iterator<int>(0), count, kernel);
  }

  /// The sum of the squares of a range. It waits for the GPU.
  template <class Range>
  [[nodiscard]] float sum_of_squares(const Range& range) const {
    return thrust::transform_reduce(thrust::cuda::par.on(stream_), range.begin(), range.end(), Square(), 0.0F, Plus());
  }

  template <class T>
  void copy(T* to, const T* from, int count) const {
    check(cudaMemcpyAsync(to, from, sizeof(T) * static_cast<std::size_t>(count), cudaMemcpyDefault, stream_));
  }

  void wait() const { check(cudaStreamSynchronize(stream_)); }

 private:
  cudaStream_t stream_;
  std::unique_ptr<cublasContext, cublasStatus_t (*)(cublasHandle_t)> blas_{nullptr, cublasDestroy};
};

constexpr int vocabulary = 256;

/// Row r encodes bytes [r, r + context) of the text, so that an embedding is a matrix product in both directions.
struct OneHot {
  const unsigned char* text;
  bf16* out;
  int context;

  __device__ void operator()(int i) const {
    const int row = i / (context * vocabulary), place = i / vocabulary % context;
    out[i] = bf16(text[row + place] == i % vocabulary ? 1.0F : 0.0F);
  }
};

/// Zeroes `values` wherever `gate` is not positive: ReLU, and its gradient.
struct Gate {
  const bf16* gate;
  bf16* values;

  __device__ void operator()(int i) const {
    if (static_cast<float>(gate[i]) <= 0) values[i] = bf16(0.0F);
  }
};

/// Writes a row's cross-entropy, and replaces its logits by their gradient times `factor`.
struct CrossEntropy {
  const unsigned char* targets;
  bf16* logits;
  float* losses;
  float factor;

  __device__ void operator()(int r) const {
    const int first = r * vocabulary;
    bf16* row = logits + first;
    float top = static_cast<float>(row[0]), sum = 0;
    for (int c = 1; c < vocabulary; ++c) top = fmaxf(top, static_cast<float>(row[c]));
    for (int c = 0; c < vocabulary; ++c) sum += expf(static_cast<float>(row[c]) - top);
    losses[r] = logf(sum) + top - static_cast<float>(row[targets[r]]);
    for (int c = 0; c < vocabulary; ++c) {
      row[c] = bf16(factor * (expf(static_cast<float>(row[c]) - top) / sum - (c == targets[r] ? 1.0F : 0.0F)));
    }
  }
};

}  // namespace mlp
