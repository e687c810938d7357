#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include <zerocore/model/model.hpp>

namespace zerocore::detail {

using Initializer = std::function<void(ParamId, std::int64_t, std::span<float>)>;

/// A model, as the engine sees it. All but the first two may be empty.
struct ModelHooks {
  std::function<void(Manifest&)> describe;
  Initializer initialize;
  std::function<void(const Weights&)> weights_arrived{};
  std::function<void(UnitId)> weights_left{};
  std::function<void()> weights_changing{};
  std::function<void()> detaching{};
};

template <class M>
ModelHooks hooks_of(M& model) {
  using Traits = ModelTraits<M>;
  ModelHooks hooks{[&model](Manifest& manifest) { Traits::describe(model, manifest); },
                   [&model](ParamId param, std::int64_t offset, std::span<float> out) {
                     Traits::initialize(model, param, offset, out);
                   }};
  if constexpr (requires(const Weights& weights) { Traits::weights_arrived(model, weights); }) {
    hooks.weights_arrived = [&model](const Weights& weights) { Traits::weights_arrived(model, weights); };
  }
  if constexpr (requires(UnitId unit) { Traits::weights_left(model, unit); }) {
    hooks.weights_left = [&model](UnitId unit) { Traits::weights_left(model, unit); };
  }
  if constexpr (requires { Traits::weights_changing(model); }) {
    hooks.weights_changing = [&model] { Traits::weights_changing(model); };
  }
  if constexpr (requires { Traits::detaching(model); }) hooks.detaching = [&model] { Traits::detaching(model); };
  return hooks;
}

}  // namespace zerocore::detail
