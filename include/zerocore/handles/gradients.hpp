#pragma once

#include <initializer_list>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include <zerocore/handles/handle.hpp>

namespace zerocore {

/// A parameter and a gradient for it that the caller owns, in the device's memory: `{weight, weight_gradient}`.
class ParamGradient {
 public:
  template <Number T>
  ParamGradient(ParamId param, std::span<const T> gradient)
      : given_{param, gradient.data()}, size_(std::ssize(gradient)), type_(detail::data_type<T>) {}

  /// From a vector, an array or a mutable span.
  template <class Range>
  requires requires(const Range& range) { std::span(range); }
  ParamGradient(ParamId param, const Range& gradient)
      : ParamGradient(param, std::span<const std::remove_cvref_t<decltype(*std::data(gradient))>>(gradient)) {}

 private:
  friend class Gradients;

  detail::GivenGradient given_;
  std::int64_t size_;
  detail::DataType type_;
};

/// One opening of a unit's gradients. It starts at zeros. Dropping it without `commit` spoils the step.
class Gradients : detail::Handle<Gradients> {
 public:
  /// Use Pass::open.
  Gradients(const std::shared_ptr<detail::Engine>& engine, UnitId unit)
      : Handle(engine), opening_(engine->run([&] {
          detail::Opening opening = engine->gradients.open(unit);
          ++engine->open_gradients;
          return opening;
        })) {}

  Gradients(Gradients&&) noexcept = default;
  Gradients& operator=(Gradients&&) noexcept = default;
  ~Gradients() { end(); }

  [[nodiscard]] UnitId unit() const { return opening_.unit; }

  /// A buffer to write a parameter's gradient into, valid until `commit`. The parameter now has a gradient.
  template <Number T>
  [[nodiscard]] std::span<T> view(ParamId param) {
    detail::Engine& owner = checked("view()", param, detail::data_type<T>);
    std::byte* data = owner.run([&] { return owner.gradients.view(opening_, param); });
    return {reinterpret_cast<T*>(data), detail::to_size(owner.context.layout.size(param))};
  }

  /// Adds a gradient that the caller owns, in the device's memory. The parameter now has a gradient.
  template <Number T>
  void add(ParamId param, std::span<const T> gradient) {
    add({ParamGradient(param, gradient)});
  }

  /// The same, for a vector, an array or a mutable span.
  template <class Range>
  requires requires(const Range& range) { std::span(range); }
  void add(ParamId param, const Range& gradient) { add({ParamGradient(param, gradient)}); }

  /// Adds several at once, which on a GPU takes one launch and not one for each. If one is refused, none is added.
  void add(std::span<const ParamGradient> gradients) {
    detail::Engine& owner = *engine("add()");
    const detail::Occupancy::Call inside(owner.context.occupancy);
    given_.clear();
    for (const ParamGradient& gradient : gradients) {
      const ParamId param = gradient.given_.param;
      checked("add()", param, gradient.type_);
      if (const std::int64_t size = owner.context.layout.size(param); gradient.size_ != size) {
        throw UsageError(detail::text("parameter ", detail::in_quotes(owner.context.manifest.name(param)), " has ",
                                      size, " elements, but add() was given ", gradient.size_));
      }
      given_.push_back(gradient.given_);
    }
    owner.run([&] {
      for (const auto& [param, data] : given_) {
        if (owner.context.layout.size(param) == 0 || owner.context.queues.can_read(data)) continue;
        throw UsageError("add() was given a gradient for " + detail::in_quotes(owner.context.manifest.name(param)) +
                         " that is not in the memory of the optimizer's GPU");
      }
      owner.gradients.add(opening_, given_);
    });
  }

  void add(std::initializer_list<ParamGradient> gradients) { add(std::span(gradients)); }

  /// Drops what this opening holds for a parameter. Earlier commits stand.
  void mark_unused(ParamId param) {
    detail::Engine& owner = *engine("mark_unused()");
    detail::require_in_unit(owner.context.manifest, param, unit());
    owner.run([&] { owner.gradients.mark_unused(opening_, param); });
  }

  /// Adds this opening to the step's sum, and ends the handle.
  void commit() {
    detail::Engine& owner = *engine("commit()");
    owner.run([&] {
      owner.agreement.commit(opening_);
      close(owner);
    });
    detach();
  }

 private:
  friend Handle;

  detail::Engine& checked(const char* call, ParamId param, detail::DataType type) const {
    detail::Engine& owner = *engine(call);
    const Manifest& manifest = owner.context.manifest;
    detail::require_in_unit(manifest, param, unit());
    if (!manifest.spec(param).trainable) {
      throw UsageError("parameter " + detail::in_quotes(manifest.name(param)) +
                       " has trainable = false, so it has no gradient; use freeze() for one that may train later");
    }
    detail::require_type(owner.context, param, type);
    return owner;
  }

  void drop(detail::Engine& owner) noexcept {
    owner.quietly([&] { owner.gradients.drop(opening_); });
    close(owner);
  }

  void close(detail::Engine& owner) noexcept {
    opening_.parts.clear();
    --owner.open_gradients;
  }

  detail::Opening opening_;
  std::vector<detail::GivenGradient> given_;  ///< Kept for its capacity.
};

/// One backward pass. A step may have any number, and ranks need not have the same. Dropping it without `finish`
/// spoils the step.
class Pass : detail::Handle<Pass> {
 public:
  /// Use ShardedOptimizer::begin_pass.
  explicit Pass(const std::shared_ptr<detail::Engine>& engine) : Handle(engine) {
    engine->run([&] {
      engine->require_not_prepared("begin_pass()");
      ++engine->open_passes;
    });
  }

  Pass(Pass&&) noexcept = default;
  Pass& operator=(Pass&&) noexcept = default;
  ~Pass() { end(); }

  /// It needs no gather, and a unit may be opened any number of times.
  [[nodiscard]] Gradients open(UnitId unit) {
    const std::shared_ptr<detail::Engine>& owner = engine("open()");
    static_cast<void>(owner->context.manifest.name(unit));  // checks the id
    return {owner, unit};
  }

  /// Waits for this rank's reductions, and ends the handle.
  void finish() {
    detail::Engine& owner = *engine("finish()");
    owner.run([&] {
      owner.sums.finish_reductions();
      --owner.open_passes;
    });
    detach();
  }

 private:
  friend Handle;

  static void drop(detail::Engine& owner) noexcept {
    owner.step.spoiled = true;
    --owner.open_passes;
  }
};

}  // namespace zerocore
