// Gathering that the model hears of, and the units that stay gathered from one change of weights to the next.
#pragma once

#include <memory>
#include <type_traits>

#include <zerocore/engine/engine.hpp>
#include <zerocore/handles/weights.hpp>

namespace zerocore::detail {

inline Weights gather(const std::shared_ptr<Engine>& engine, UnitId unit) {
  const Occupancy::Call inside(engine->context.occupancy);
  Weights weights(engine, unit);
  if (engine->model.weights_arrived && engine->weights.is_only_handle(unit)) engine->model.weights_arrived(weights);
  return weights;
}

inline void pin(const std::shared_ptr<Engine>& engine, UnitId unit) {
  const Weights weights = gather(engine, unit);
  if (!engine->weights.is_pinned(unit)) engine->weights.pin(unit);
}

inline void unpin(Engine& engine, UnitId unit) noexcept {
  if (!engine.weights.is_pinned(unit)) return;
  if (engine.model.weights_left && engine.weights.is_only_handle(unit)) engine.model.weights_left(unit);
  engine.quietly([&] { engine.weights.unpin(unit); });
}

inline void pin_kept(const std::shared_ptr<Engine>& engine) {
  if (engine->context.wakefulness == Wakefulness::asleep) return;
  for (const UnitId unit : engine->kept) pin(engine, unit);
}

/// Wraps every call that may change weights. Resident units are let go too: on an accelerator, that is what makes the
/// change wait for the model's work, and the model's next work for the change.
template <class Change>
auto changing_weights(const std::shared_ptr<Engine>& engine, const Change& change) {
  const Occupancy::Call inside(engine->context.occupancy);
  if (engine->model.weights_changing) engine->model.weights_changing();
  for (const UnitId unit : engine->kept) unpin(*engine, unit);
  const auto attempt = [&] {
    try {
      return change();
    } catch (...) {
      // An optimizer that has failed or is torn refuses to gather, and the first error is the one that says why.
      engine->quietly([&] { pin_kept(engine); });
      throw;
    }
  };
  if constexpr (std::is_void_v<decltype(change())>) {
    attempt();
    pin_kept(engine);
  } else {
    auto result = attempt();
    pin_kept(engine);
    return result;
  }
}

}  // namespace zerocore::detail
