// What an optimizer may do next.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include <zerocore/errors.hpp>

namespace zerocore::detail {

enum class State {
  at_rest,
  in_pass,       ///< A Pass or a Gradients is open.
  prepared,      ///< A PreparedStep is waiting for `apply` or `skip`.
  step_dropped,  ///< It was destroyed instead. The next call ends that step, which a destructor cannot.
  averaged,      ///< The moving average stands in for the weights.
  asleep,
  asleep_with_weights,
  partly_loaded,  ///< A load or an import failed after it had begun to overwrite the state.
  broken,         ///< A call failed in a way that may have left the ranks out of step.
};

/// A kind of call: the states that allow it, and what else it needs.
struct CallKind {
  static constexpr unsigned moves_weights = 1;  ///< No Weights handle may be alive.
  static constexpr unsigned runs_ahead = 2;     ///< It need not wait for the steps in the StepQueue.

  unsigned states = 0;
  unsigned traits;

  constexpr CallKind(std::initializer_list<State> allowed, unsigned its_traits = 0) : traits(its_traits) {
    for (const State state : allowed) states |= 1U << static_cast<int>(state);
  }

  [[nodiscard]] constexpr bool has(unsigned trait) const { return (traits & trait) != 0; }
};

namespace allowed {

using enum State;
inline constexpr unsigned moving = CallKind::moves_weights, ahead = CallKind::runs_ahead;

inline constexpr CallKind wait({at_rest, in_pass, prepared, averaged, asleep_with_weights, asleep}, ahead);
inline constexpr CallKind gather({at_rest, in_pass, prepared, averaged, asleep_with_weights}, ahead);
inline constexpr CallKind work({at_rest, in_pass, prepared, averaged});
inline constexpr CallKind train({at_rest, in_pass}, ahead);
inline constexpr CallKind save({at_rest, in_pass});
inline constexpr CallKind freeze({at_rest, averaged});
inline constexpr CallKind change({at_rest}, moving);  ///< A step, a write or an import.
inline constexpr CallKind queue({at_rest}, moving | ahead);
inline constexpr CallKind load({at_rest, partly_loaded}, moving);
inline constexpr CallKind set_aside({at_rest, averaged}, moving);  ///< `use_average` and `sleep`.
inline constexpr CallKind wake({asleep, asleep_with_weights}, moving);

}  // namespace allowed

class Lifecycle {
 public:
  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] bool is_asleep() const { return state_ == State::asleep || state_ == State::asleep_with_weights; }
  /// The error that broke the optimizer, or the call that left it partly loaded.
  [[nodiscard]] const std::string& cause() const { return cause_; }

  /// Nothing leads out of `broken`.
  void enter(State next, std::string_view cause = {}) {
    if (state_ == State::broken) return;
    state_ = next;
    cause_ = cause;
  }

  void require(const CallKind& kind, std::string_view call) const {
    if ((kind.states >> static_cast<int>(state_) & 1U) == 0) refuse(call);
  }

 private:
  [[noreturn]] ZEROCORE_DETAIL_RARE void refuse(std::string_view call) const {
    if (state_ == State::broken) throw CommError("this optimizer has failed, and must be destroyed: " + cause_);
    if (state_ == State::partly_loaded)
      throw CheckpointError(cause_ + " failed with the optimizer's state partly replaced: load a checkpoint to go on");
    fail<UsageError>(
        call, " was called ",
        is_asleep()                 ? "while this optimizer is asleep: call wake() first, on all ranks"
        : state_ == State::averaged ? "while the moving average is in use: call use_average(false) first"
        : state_ == State::in_pass
            ? "while a pass is open, or while gradients are open: commit() the gradients and finish() the pass first"
            : "during a prepared step: apply() or skip() it first");
  }

  State state_ = State::at_rest;
  std::string cause_;
};

}  // namespace zerocore::detail
