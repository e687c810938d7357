// Which checkpoints an optimizer's state descends from.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <vector>

namespace zerocore::detail {

/// Microseconds since 1970.
inline std::int64_t stamp_now() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::microseconds>(now).count();
}

/// A run is one optimizer's life, and is numbered by when that began. No two of a process have the same number.
inline std::int64_t new_run() {
  static std::atomic<std::int64_t> latest;
  std::int64_t before = latest, run = 0;
  do {
    run = std::max(before + 1, stamp_now());
  } while (!latest.compare_exchange_weak(before, run));
  return run;
}

struct Ancestor {
  std::int64_t run = 0;
  std::int64_t stamp = 0;  ///< Its checkpoints up to this stamp led to the state.
};

/// The runs that led to some state, oldest first.
using Lineage = std::vector<Ancestor>;

/// Only rank 0's run and lineage reach a checkpoint.
struct RunHistory {
  std::int64_t began = stamp_now();
  std::int64_t run = new_run();
  Lineage earlier_runs;
  std::vector<std::int64_t> stamps;  ///< Of the checkpoints that were loaded or begun. The next must sort after them.
  std::int64_t resumed_from = -1;    ///< The stamp of the last one loaded, until a save is known to have succeeded.
};

}  // namespace zerocore::detail
