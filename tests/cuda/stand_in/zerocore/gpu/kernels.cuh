// The same two kernels, as loops. Blocks and threads run backwards: none may count on another's having run.
#pragma once

#include <zerocore/gpu/tiles.cuh>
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
  GradientStats stats;
  for (int thread = threads; thread-- > 0;) stats += tiles.run(index, block, thread);
  GradientStats* const result = tiles.table.at(index).task.stats;
  if (result == nullptr || !tiles.leave(index, block, stats)) return;
  stats = {};
  for (int thread = threads; thread-- > 0;) stats += tiles.collect(index, thread);
  write(result, stats);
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
