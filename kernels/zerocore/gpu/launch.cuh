// The two ways to start a kernel. Neither allocates or synchronises.
#pragma once

#include <thrust/execution_policy.h>
#include <thrust/for_each.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/system_error.h>

#include <cstdint>
#include <cub/block/block_reduce.cuh>

#include <zerocore/numeric/kernel.hpp>

namespace zerocore::detail::gpu {

/// Calls `body(i)` for each i below `count`, neighbours on neighbouring threads.
template <class Body>
cudaError_t for_each(cudaStream_t stream, std::int64_t count, const Body& body) {
  try {
    thrust::for_each_n(thrust::cuda::par_nosync.on(stream), thrust::counting_iterator<std::int64_t>(0), count, body);
    return cudaSuccess;
  } catch (const thrust::system_error& error) {
    return static_cast<cudaError_t>(error.code().value());
  }
}

struct AddStats {
  __device__ GradientStats operator()(GradientStats a, const GradientStats& b) const { return a += b; }
};

/// Told only the number of threads, ptxas would spill registers to fit in a fourth group.
template <int Threads, class Term>
__global__ void __launch_bounds__(Threads, 2) sum_groups_kernel(Term term, GradientStats* sums) {
  using Reduce = cub::BlockReduce<GradientStats, Threads>;
  __shared__ typename Reduce::TempStorage storage;
  const GradientStats sum =
      Reduce(storage).Reduce(term(static_cast<int>(blockIdx.x), static_cast<int>(threadIdx.x)), AddStats{});
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

/// Sets each `sums[group]` to the sum of `term(group, thread)` over the threads, in an order that never varies.
template <int Threads, class Term>
cudaError_t sum_groups(cudaStream_t stream, int groups, const Term& term, GradientStats* sums) {
  sum_groups_kernel<Threads><<<static_cast<unsigned>(groups), Threads, 0, stream>>>(term, sums);
  return cudaGetLastError();
}

}  // namespace zerocore::detail::gpu
