#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include <zerocore/model/model.hpp>

namespace zerocore::detail {

/// A model, as the engine sees it. Each function takes `model` first. All but the first two may be null.
struct ModelHooks {
  void* model = nullptr;
  void (*describe)(void*, Manifest&) = nullptr;
  void (*initialize)(void*, ParamId, std::int64_t, std::span<float>) = nullptr;
  void (*weights_arrived)(void*, const Weights&) = nullptr;
  void (*weights_left)(void*, UnitId) = nullptr;
  void (*weights_changing)(void*) = nullptr;
  void (*detaching)(void*) = nullptr;
};

template <class M>
ModelHooks hooks_of(M& model) {
  using Traits = ModelTraits<M>;
  ModelHooks hooks{const_cast<void*>(static_cast<const void*>(std::addressof(model)))};
  hooks.describe = [](void* m, Manifest& manifest) { Traits::describe(*static_cast<M*>(m), manifest); };
  hooks.initialize = [](void* m, ParamId param, std::int64_t offset, std::span<float> out) {
    Traits::initialize(*static_cast<M*>(m), param, offset, out);
  };
  if constexpr (requires(const Weights& weights) { Traits::weights_arrived(model, weights); })
    hooks.weights_arrived = [](void* m, const Weights& weights) {
      Traits::weights_arrived(*static_cast<M*>(m), weights);
    };
  if constexpr (requires(UnitId unit) { Traits::weights_left(model, unit); })
    hooks.weights_left = [](void* m, UnitId unit) { Traits::weights_left(*static_cast<M*>(m), unit); };
  if constexpr (requires { Traits::weights_changing(model); })
    hooks.weights_changing = [](void* m) { Traits::weights_changing(*static_cast<M*>(m)); };
  if constexpr (requires { Traits::detaching(model); })
    hooks.detaching = [](void* m) { Traits::detaching(*static_cast<M*>(m)); };
  return hooks;
}

}  // namespace zerocore::detail
