#pragma once

#include <initializer_list>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>

#include <zerocore/handles/handle.hpp>

namespace zerocore {

/// A parameter and a gradient for it that the caller owns, in the device's memory: `{weight, weight_gradient}`.
class ParamGradient {
 public:
  template <Number T>
  ParamGradient(ParamId param, std::span<const T> gradient)
      : given_{param, gradient.data(), std::ssize(gradient), detail::data_type<T>} {}

  /// The optimizer may keep `owner` and overwrite the gradient, which spares it a copy of a large one on the host,
  /// if that is added by itself.
  template <Number T>
  ParamGradient(ParamId param, std::span<T> gradient, std::shared_ptr<void> owner)
      : given_{param, gradient.data(), std::ssize(gradient), detail::data_type<T>, std::move(owner)} {}

  /// From a vector, an array or a mutable span.
  template <class Range>
  requires requires(const Range& range) { std::span(range); }
  ParamGradient(ParamId param, const Range& gradient)
      : ParamGradient(param, std::span<const std::remove_cvref_t<decltype(*std::data(gradient))>>(gradient)) {}

  /// From a thrust::device_vector, or a DeviceRange.
  template <class Range>
  requires requires(const Range& range) { range.data().get(); }
  ParamGradient(ParamId param, const Range& gradient)
      : ParamGradient(param, std::span(gradient.data().get(), gradient.size())) {}

 private:
  friend detail::Core;

  detail::GivenGradient given_;
};

/// Buffers for one unit's gradients, which start at zeros. If it is dropped without `commit`, all ranks discard the
/// step.
class Gradients : detail::Handle<Gradients> {
 public:
  /// Use Pass::open.
  Gradients(const std::shared_ptr<detail::Core>& core, UnitId unit)
      : Handle(core), unit_(unit), opened_(core->open(unit)) {}

  Gradients(Gradients&&) noexcept = default;
  Gradients& operator=(Gradients&&) noexcept = default;
  ~Gradients() { end(); }

  [[nodiscard]] UnitId unit() const { return unit_; }

  /// A buffer to write a parameter's gradient into, valid until `commit`. The parameter now has a gradient.
  template <Number T>
  [[nodiscard]] std::span<T> view(ParamId param) {
    detail::Core& owner = *core("view()");
    return {reinterpret_cast<T*>(owner.view(*opened_, param, detail::data_type<T>)),
            detail::to_size(owner.manifest().size(param))};
  }

  /// Adds a gradient that the caller owns, in the device's memory. The parameter now has a gradient.
  template <Number T>
  void add(ParamId param, std::span<const T> gradient) {
    add({ParamGradient(param, gradient)});
  }

  /// The same, for a vector, an array, a mutable span, a thrust::device_vector or a DeviceRange.
  template <class Range>
  requires std::is_constructible_v<ParamGradient, ParamId, const Range&>
  void add(ParamId param, const Range& gradient) { add({ParamGradient(param, gradient)}); }

  /// Adds several at once, which on a GPU takes one launch and not one for each. If one is refused, none is added.
  void add(std::span<const ParamGradient> gradients) { core("add()")->add(*opened_, gradients); }

  void add(std::initializer_list<ParamGradient> gradients) { add(std::span(gradients)); }

  /// Drops what this handle holds for a parameter. Earlier commits stand.
  void mark_unused(ParamId param) { core("mark_unused()")->mark_unused(*opened_, param); }

  /// Adds these gradients to the step's sum, and ends the handle.
  void commit() {
    core("commit()")->commit(*opened_);
    detach();
  }

 private:
  friend Handle;

  void drop(detail::Core& owner) noexcept { owner.drop(*opened_); }

  UnitId unit_;
  std::shared_ptr<detail::OpenGradients> opened_;
};

/// One backward pass. A step may have any number, and ranks need not have the same. If it is dropped without
/// `finish`, all ranks discard the step.
class Pass : detail::Handle<Pass> {
 public:
  /// Use ShardedOptimizer::begin_pass.
  explicit Pass(const std::shared_ptr<detail::Core>& core) : Handle(core) { core->begin_pass(); }

  Pass(Pass&&) noexcept = default;
  Pass& operator=(Pass&&) noexcept = default;
  ~Pass() { end(); }

  /// It needs no gather, and a unit may be opened any number of times.
  [[nodiscard]] Gradients open(UnitId unit) { return {core("open()"), unit}; }

  /// Waits for this rank's reductions, and ends the handle.
  void finish() {
    core("finish()")->finish_pass();
    detach();
  }

 private:
  friend Handle;

  static void drop(detail::Core& owner) noexcept { owner.drop_pass(); }
};

}  // namespace zerocore
