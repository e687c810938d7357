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
  Weights(const std::shared_ptr<detail::Core>& core, UnitId unit) : Handle(core), unit_(unit) { core->acquire(unit); }

  Weights(Weights&&) noexcept = default;
  Weights& operator=(Weights&&) noexcept = default;
  ~Weights() { end(); }

  [[nodiscard]] UnitId unit() const { return unit_; }

  /// A parameter of this unit: dense, and 256-byte aligned. `T` is float with `keep_fp32`, else the precision's type.
  template <Number T>
  [[nodiscard]] std::span<const T> view(ParamId param) const {
    const detail::Core& owner = *core("view()");
    return {reinterpret_cast<const T*>(owner.address(unit_, param, detail::data_type<T>)),
            detail::to_size(owner.manifest().size(param))};
  }

  /// Lets go before the handle's end.
  void release() noexcept { end(); }

 private:
  friend Handle;

  void drop(detail::Core& owner) const noexcept { owner.release(unit_); }

  UnitId unit_;
};

}  // namespace zerocore
