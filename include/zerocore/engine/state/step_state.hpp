#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include <zerocore/engine/memory/buffer.hpp>
#include <zerocore/engine/ranks/bit_set.hpp>

namespace zerocore::detail {

/// What is known of one chunk's gradient sum. Its buffer means nothing unless this says so.
struct SumState {
  bool filled = false;
  bool measured = false;  ///< Its statistics are up to date.
  /// A handle writes straight into it, which saves a pass. Other handles that commit meanwhile wait in `parked`.
  bool lent = false;
  std::vector<Buffer> parked;
  /// The fp32 buffer starts with the step's only gradient so far, still in 16 bits. That is exact, and saves widening
  /// it and reading it wide.
  bool narrow = false;
  Buffer spare;  ///< Room for a narrow gradient that was still being written when a second one began.
  std::int64_t times_opened = 0;
  std::int64_t additions = 0;   ///< Of commits or of the ranks' means, but for one that wrote straight into it.
  std::uint64_t roundings = 0;  ///< Each takes other random bits.
};

/// All that one step gathers. However the step ends, this is replaced whole, so nothing leaks into the next.
struct StepState {
  float loss_scale;
  std::vector<SumState> sums;
  BitSet present;                ///< The parameters with a gradient: on this rank, until the step unites the ranks.
  BitSet given;                  ///< Those to which this rank has given one.
  bool committed = false;        ///< This rank has committed gradients.
  bool abandoned = false;        ///< A Pass or Gradients was dropped unfinished.
  std::string refusal;           ///< Why this step must not be taken. All ranks then throw it, as a UsageError.
  std::string refusal_if_empty;  ///< The same, but only if no rank has any gradient.

  StepState(float scale, std::size_t chunks, std::size_t params)
      : loss_scale(scale), sums(chunks), present(params), given(params) {}
};

/// What training has made of the parameters, besides their values.
struct Progress {
  std::vector<std::int64_t> steps;  ///< For each parameter, how many updates it has had.
  BitSet frozen;
  std::int64_t futile_skips = 0;                ///< Overflows in a row that a lower scale could not cure.
  std::vector<std::int64_t> checkpoint_stamps;  ///< Of those that were saved or loaded. The next must sort after them.
  std::chrono::system_clock::time_point began = std::chrono::system_clock::now();

  explicit Progress(std::size_t params) : steps(params), frozen(params) {}
};

}  // namespace zerocore::detail
