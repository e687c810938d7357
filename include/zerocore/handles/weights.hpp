#pragma once

#include <memory>
#include <span>
#include <utility>

#include <zerocore/handles/handle.hpp>

namespace zerocore {

/// One unit's weights, whole and in the device's memory for as long as this lives.
class Weights : detail::Handle<Weights> {
 public:
  /// Use ShardedOptimizer::gather.
  Weights(const std::shared_ptr<detail::Engine>& engine, UnitId unit) : Handle(acquire(engine, unit)), unit_(unit) {}

  Weights(Weights&&) noexcept = default;
  Weights& operator=(Weights&&) noexcept = default;
  ~Weights() { end(); }

  [[nodiscard]] UnitId unit() const { return unit_; }

  /// A parameter of this unit: dense, and 256-byte aligned. `T` is float with `keep_fp32`, else the precision's type.
  template <Number T>
  [[nodiscard]] std::span<const T> view(ParamId param) const {
    const detail::Engine& owner = *engine("view()");
    detail::require_in_unit(owner.context.manifest, param, unit_);
    detail::require_type(owner.context, param, detail::data_type<T>);
    return {reinterpret_cast<const T*>(owner.weights.address(param)),
            detail::to_size(owner.context.layout.size(param))};
  }

  /// Lets go before the handle's end.
  void release() noexcept { end(); }

 private:
  friend Handle;

  static std::shared_ptr<detail::Engine> acquire(const std::shared_ptr<detail::Engine>& engine, UnitId unit) {
    static_cast<void>(engine->context.manifest.name(unit));  // checks the id
    engine->run([&] {
      engine->agreement.gather(unit);
      engine->weights.acquire(unit);
    });
    return engine;
  }

  void drop(detail::Engine& owner) const noexcept {
    if (owner.model.weights_left && owner.weights.is_only_handle(unit_)) owner.model.weights_left(unit_);
    owner.quietly([&] { owner.weights.release(unit_); });
  }

  UnitId unit_;
};

}  // namespace zerocore
