#pragma once

#include <type_traits>

#include <zerocore/engine/engine.hpp>
#include <zerocore/handles/weights.hpp>

namespace zerocore::detail {

/// Gathering that the model hears of, and the units that stay gathered from one change of weights to the next.
class KeptWeights {
 public:
  explicit KeptWeights(Engine& engine) : engine_(engine) {}

  Weights gather(UnitId unit) {
    const ThreadGate::Call inside(engine_.context_.gate);
    Weights weights(engine_.shared_from_this(), unit);
    if (engine_.model_.weights_arrived && engine_.weights_.is_only_handle(unit))
      engine_.model_.weights_arrived(weights);
    return weights;
  }

  void pin(UnitId unit) {
    const Weights weights = gather(unit);
    if (!engine_.weights_.is_pinned(unit)) engine_.weights_.pin(unit);
  }

  void unpin(UnitId unit) noexcept {
    if (!engine_.weights_.is_pinned(unit)) return;
    if (engine_.model_.weights_left && engine_.weights_.is_only_handle(unit)) engine_.model_.weights_left(unit);
    engine_.without_throwing([&] { engine_.weights_.unpin(unit); });
  }

  /// Wraps every call that may change weights. Resident units are let go too: on an accelerator, that is what makes the
  /// change wait for the model's work, and the model's next work for the change.
  template <class Change>
  auto changing(const Change& change) {
    const ThreadGate::Call inside(engine_.context_.gate);
    if (engine_.model_.weights_changing) engine_.model_.weights_changing();
    for (const UnitId unit : engine_.kept_) unpin(unit);
    const auto attempt = [&] {
      try {
        return change();
      } catch (...) {
        // An optimizer that has failed or is partly loaded refuses to gather, and the first error says why.
        engine_.without_throwing([&] { pin_kept(); });
        throw;
      }
    };
    if constexpr (std::is_void_v<decltype(change())>) {
      attempt();
      pin_kept();
    } else {
      auto result = attempt();
      pin_kept();
      return result;
    }
  }

 private:
  void pin_kept() {
    if (engine_.context_.sleep_state == SleepState::asleep) return;
    for (const UnitId unit : engine_.kept_) pin(unit);
  }

  Engine& engine_;
};

}  // namespace zerocore::detail
