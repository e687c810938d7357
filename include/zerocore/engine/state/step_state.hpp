#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <zerocore/engine/memory/buffer.hpp>
#include <zerocore/engine/ranks/bit_set.hpp>

namespace zerocore::detail {

/// What one chunk's gradient sum holds in this step. Its buffer is never cleared, so only this says what is in it.
///
/// Two shortcuts each save a pass over memory. The step's first Gradients may write directly into the sum's buffer: the
/// sum is then *lent*. If that buffer is fp32 and the gradient has 16 bits, the gradient stays in 16 bits at the start
/// of the buffer, and is widened only if a second one arrives: the sum is then *narrow*.
struct SumState {
  bool filled = false;    ///< The buffer holds at least one gradient.
  bool measured = false;  ///< The statistics for the norm are those of the buffer's present contents.
  bool lent = false;
  bool narrow = false;
  /// Gradients that other handles committed while the sum was lent. They are added, in order, when it comes back.
  std::vector<Buffer> waiting;
  /// Reserved when a second handle opens while the sum is lent and narrow. Widening copies through it, so that a
  /// commit never has to allocate.
  Buffer spare;
  std::int64_t times_opened = 0;  ///< By any handle. If it is over 1, the next step does not let the sum be narrow.
  std::int64_t additions = 0;     ///< How many gradients, or means over ranks, a kernel has added to it.
  std::int64_t reductions = 0;    ///< At commits, by any of its replicas.
  bool same_on_replicas = false;  ///< It is their mean already.
  std::uint64_t roundings = 0;    ///< How often it was rounded stochastically. Each time takes other random bits.
  std::uint64_t packings = 0;     ///< The same for quantising.
};

/// All that builds up between two steps. However a step ends, this is replaced whole, so nothing leaks into the next.
struct StepState {
  float loss_scale;
  std::vector<SumState> sums;    ///< For each chunk.
  BitSet given;                  ///< The parameters to which this rank has given a gradient.
  BitSet present;                ///< The same, until the step begins. From then on, those to which any rank has.
  bool committed = false;        ///< This rank has committed gradients.
  bool abandoned = false;        ///< A Pass or Gradients was dropped unfinished.
  std::string refusal;           ///< Why this step must not be taken. All ranks then throw it, as a UsageError.
  std::string refusal_if_empty;  ///< The same, but it counts only if no rank has any gradient.

  StepState(float scale, std::size_t chunks, std::size_t params)
      : loss_scale(scale), sums(chunks), given(params), present(params) {}
};

}  // namespace zerocore::detail
