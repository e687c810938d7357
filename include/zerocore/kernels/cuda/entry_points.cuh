// The two kernels that everything runs in.
#pragma once

#include <cub/block/block_reduce.cuh>

#include <zerocore/kernels/cuda/tiles.cuh>

namespace zerocore::detail::gpu {

template <class Kernel>
__global__ void __launch_bounds__(threads_per_block, Tuning<Kernel>::blocks_per_sm)
    run_tiles(const __grid_constant__ RunTiles<Kernel> tiles) {
  tiles(static_cast<int>(blockIdx.x), static_cast<int>(threadIdx.x));
}

struct AddStats {
  __device__ GradientStats operator()(GradientStats a, const GradientStats& b) const { return a += b; }
};

template <class Kernel>
__global__ void __launch_bounds__(threads_per_block, Tuning<Kernel>::blocks_per_sm)
    measure_tiles(const __grid_constant__ MeasureTiles<Kernel> tiles) {
  using Reduce = cub::BlockReduce<GradientStats, threads_per_block>;
  __shared__ typename Reduce::TempStorage storage;
  const auto block = static_cast<int>(blockIdx.x), thread = static_cast<int>(threadIdx.x);
  const int index = tiles.table.index_of(block);

  GradientStats stats = tiles.run(index, block, thread);
  GradientStats* const result = tiles.table.at(index).task.stats;
  if (result == nullptr) return;
  stats = Reduce(storage).Reduce(stats, AddStats{});
  if (!__syncthreads_or(thread == 0 && tiles.leave(index, block, stats))) return;
  stats = Reduce(storage).Reduce(tiles.collect(index, thread), AddStats{});
  if (thread == 0) write(result, stats);
}

/// For cudaLaunchKernel.
template <class Kernel>
const void* kernel_for(const RunTiles<Kernel>&) {
  return reinterpret_cast<const void*>(&run_tiles<Kernel>);
}

template <class Kernel>
const void* kernel_for(const MeasureTiles<Kernel>&) {
  return reinterpret_cast<const void*>(&measure_tiles<Kernel>);
}

}  // namespace zerocore::detail::gpu
