#pragma once

#include <cstdint>
#include <vector>

#include <zerocore/engine/ranks/bit_set.hpp>
#include <zerocore/engine/state/run_history.hpp>

namespace zerocore::detail {

/// From `first_row` on, a parameter's rows were added after it had had `lag` updates.
struct LateRows {
  std::int64_t first_row = 0;
  std::int64_t lag = 0;
};

/// What lasts from step to step, besides the shards and the policies.
struct Progress {
  std::vector<std::int64_t> steps;          ///< For each parameter, how many updates it has had.
  std::vector<std::vector<LateRows>> late;  ///< For each parameter, in order of rows.
  BitSet frozen;
  /// The weights that were written or came from a checkpoint, and so are no longer a base model's.
  BitSet own_weights;
  std::int64_t applied_steps = 0;
  std::uint64_t seed;             ///< Of stochastic rounding.
  std::int64_t futile_skips = 0;  ///< Overflows in a row that a lower scale could not cure.
  /// After how many of a chunk's reductions in a step its replicas expect no more, or 0. It is the same on all ranks.
  /// A wrong guess changes the last bits of a sum, so checkpoints keep it.
  std::int64_t expected_passes = 0;
  RunHistory history;

  Progress(std::size_t params, std::uint64_t first_seed)
      : steps(params), late(params), frozen(params), own_weights(params), seed(first_seed) {}
};

}  // namespace zerocore::detail
