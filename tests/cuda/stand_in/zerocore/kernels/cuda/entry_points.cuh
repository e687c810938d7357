// The same two kernels, as loops. Blocks and threads run backwards: none may count on another's having run.
#pragma once

#include <zerocore/kernels/cuda/tiles.cuh>
#include <zerocore/numeric/dispatch.hpp>

namespace zerocore::detail::gpu {

template <class Kernel>
void run_block(const RunTiles<Kernel>& tiles, int block, int threads) {
  constexpr int team_size = Tuning<Kernel>::threads_per_granule;
  if constexpr (team_size == 1) {
    for (int thread = threads; thread-- > 0;) tiles(block, thread);
  } else {
    stand_in::Team team;
    for (int first = threads - team_size; first >= 0; first -= team_size) {
      team.run(first, team_size, [&](int thread) { tiles(block, thread); });
    }
  }
}

template <class Kernel>
void run_block(const MeasureTiles<Kernel>& tiles, int block, int threads) {
  const int index = tiles.table.index_of(block);
  ThreadStats stats;
  for (int thread = threads; thread-- > 0;) stats.at(to_size(thread)) = tiles.run(index, block, thread);
  GradientStats* const result = tiles.table.at(index).task.stats;
  if (result == nullptr || !tiles.leave(index, block, reduce_block(stats))) return;
  for (int thread = threads; thread-- > 0;) stats.at(to_size(thread)) = tiles.collect(index, thread);
  write(result, reduce_block(stats));
}

template <class Tiles>
const void* kernel_for(const Tiles&) {
  static const stand_in::KernelCode code = [](int blocks, int threads, void** arguments) {
    return [blocks, threads, tiles = *static_cast<const Tiles*>(*arguments)] {
      [[maybe_unused]] const KernelArithmetic arithmetic;
      for (int block = blocks; block-- > 0;) run_block(tiles, block, threads);
    };
  };
  return &code;
}

}  // namespace zerocore::detail::gpu
