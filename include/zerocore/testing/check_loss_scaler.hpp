#pragma once

#include <concepts>
#include <cstddef>
#include <variant>
#include <vector>

#include <zerocore/model/fields.hpp>
#include <zerocore/scaler/loss_scaler.hpp>
#include <zerocore/testing/non_conforming.hpp>

namespace zerocore::testing {

/// Runs copies of a new scaler through long runs of clean steps, of overflows, and of both. Its scale must stay
/// positive and finite, never rise on an overflow, and follow from the feedback alone. `fields` must name all its
/// state.
template <LossScaler L>
requires std::copy_constructible<L>
void check_loss_scaler(const L& fresh) {
  using detail::promise;
  const auto feedback = [](int step, const L& scaler) {
    const bool overflowed = step < 5000 ? step % 7 == 6 && step < 200 : step < 5400 || (step < 6000 && step % 3 == 0);
    return ScaleFeedback(overflowed, overflowed ? 0 : static_cast<double>(scaler.scale()) * (step % 5) / 8);
  };
  const auto resumed_from = [&](L& scaler) {
    L copy = fresh;
    const std::vector<detail::Field> from = detail::fields_of(scaler);
    const std::vector<detail::Field> to = detail::fields_of(copy);
    for (std::size_t i = 0; i < from.size(); ++i) {
      std::visit([&]<class T>(T* target) { *target = *std::get<T*>(from[i].target); }, to[i].target);
    }
    return copy;
  };

  L scaler = fresh;
  L twin = fresh;
  std::vector<L> resumed{fresh};
  for (int step = 0; step < 300'000; ++step) {
    const float before = scaler.scale();
    promise(detail::is_finite(static_cast<double>(before)) && before > 0, "the scale is ", before, " at step ", step);
    promise(twin.scale() == before, "two scalers that had the same feedback differ at step ", step,
            ", so ranks would too");
    if constexpr (detail::HasFields<L>) {
      promise(resumed.back().scale() == before, "fields() leaves out some state: a scaler that is restored from it ",
              "differs at step ", step);
      if (step < 10'000 && step % 11 == 0) resumed.push_back(resumed_from(scaler));
    }
    bool at_floor = false;
    if constexpr (requires { scaler.can_back_off(); }) at_floor = !scaler.can_back_off();

    const ScaleFeedback heard = feedback(step, scaler);
    for (L* copy : {&scaler, &twin, &resumed.back()}) copy->update(heard);
    if (!heard.overflowed()) continue;
    promise(scaler.scale() <= before, "the scale rose on the overflow at step ", step);
    promise(!at_floor || scaler.scale() == before, "can_back_off() was false at step ", step, ", but the scale fell");
  }
  if constexpr (requires { scaler.can_back_off(); }) {
    for (int step = 0; step < 100'000 && scaler.can_back_off(); ++step) scaler.update(ScaleFeedback(true));
    promise(!scaler.can_back_off(), "can_back_off() stays true for ever, so endless overflows would never be reported");
  }
}

}  // namespace zerocore::testing
