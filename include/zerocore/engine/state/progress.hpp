#pragma once

#include <chrono>
#include <cstdint>
#include <vector>

#include <zerocore/engine/ranks/bit_set.hpp>

namespace zerocore::detail {

/// What lasts from step to step, besides the shards and the policies.
struct Progress {
  std::vector<std::int64_t> steps;  ///< For each parameter, how many updates it has had.
  BitSet frozen;
  std::int64_t futile_skips = 0;                ///< Overflows in a row that a lower scale could not cure.
  std::vector<std::int64_t> checkpoint_stamps;  ///< Of those that were saved or loaded. The next must sort after them.
  std::chrono::system_clock::time_point began = std::chrono::system_clock::now();

  explicit Progress(std::size_t params) : steps(params), frozen(params) {}
};

}  // namespace zerocore::detail
