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
    const ThreadGate::Call inside(engine_.context.gate);
    Weights weights(engine_.shared_from_this(), unit);
    if (engine_.model.weights_arrived && engine_.weights.is_only_handle(unit)) engine_.model.weights_arrived(weights);
    return weights;
  }

  void pin(UnitId unit) {
    const Weights weights = gather(unit);
    if (!engine_.weights.is_pinned(unit)) engine_.weights.pin(unit);
  }

  void unpin(UnitId unit) noexcept {
    if (!engine_.weights.is_pinned(unit)) return;
    if (engine_.model.weights_left && engine_.weights.is_only_handle(unit)) engine_.model.weights_left(unit);
    engine_.without_throwing([&] { engine_.weights.unpin(unit); });
  }

  /// Wraps every call that may change weights. Resident units are let go too: on an accelerator, that is what makes the
  /// change wait for the model's work, and the model's next work for the change.
  template <class Change>
  auto changing(const Change& change) {
    const ThreadGate::Call inside(engine_.context.gate);
    if (engine_.model.weights_changing) engine_.model.weights_changing();
    for (const UnitId unit : engine_.kept) unpin(unit);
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
    if (engine_.context.sleep_state == SleepState::asleep) return;
    for (const UnitId unit : engine_.kept) pin(unit);
  }

  Engine& engine_;
};

}  // namespace zerocore::detail
