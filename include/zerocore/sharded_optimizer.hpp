#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <tuple>
#include <utility>

#include <zerocore/engine/binding/bound_composition.hpp>
#include <zerocore/engine/binding/instances.hpp>
#include <zerocore/model/model.hpp>
#include <zerocore/optimizer_base.hpp>
#include <zerocore/policies.hpp>

namespace zerocore {

/// Owns a model's weights, gradients and optimizer state, sharded over the ranks, and takes its steps.
/// Most of its calls are in OptimizerBase.
template <Model M, class P = Policies<>>
class ShardedOptimizer : public OptimizerBase {
  static_assert(!std::same_as<typename P::Device, PlannedGpu>, "PlannedGpu is only for plan(): use CudaDevice.");
  static_assert(detail::check_model_hooks<M>());

 public:
  using Policies = P;
  using Hyper = typename P::Update::Hyper;
  using Options = zerocore::Options<Hyper>;

  /// All ranks construct theirs together. Policy instances follow the options, in any order; a policy that is given
  /// none is default-constructed. A model with the optional hooks must outlive the optimizer.
  template <class... Instances>
  explicit ShardedOptimizer(M& model, const Options& options = {}, Instances&&... instances)
      : OptimizerBase(detail::Engine::create(compose(options, std::forward<Instances>(instances)...),
                                             detail::Settings(options), hooks(model))) {
    if constexpr (requires(const OptimizerRef& self) { ModelTraits<M>::attached(model, self); }) {
      ModelTraits<M>::attached(model, OptimizerRef(*engine()));
    }
  }

  template <detail::InstanceOf<P> First, class... Rest>
  ShardedOptimizer(M& model, First&&, Rest&&...) : ShardedOptimizer(model) {
    static_assert(sizeof(First) == 0, "Pass the options, or {}, before the policy instances.");
  }

  /// The model is `volatile` only so that `{}`, which could be either, is taken for the options.
  template <class... Instances>
  ShardedOptimizer(const volatile M& model, const Hyper&, Instances&&...) : ShardedOptimizer(const_cast<M&>(model)) {
    static_assert((sizeof(Instances) + ... + 1) == 0,
                  "A rule's settings go in a group: write {.groups = {{.lr = ...}}}.");
  }

  /// A group's settings, to change between steps, on all ranks alike. The reference is valid for good.
  Hyper& group(std::size_t index) { return groups(index)[index]; }
  [[nodiscard]] const Hyper& group(std::size_t index) const { return groups(index)[index]; }
  [[nodiscard]] std::size_t group_count() const { return composition().group_count(); }

  /// The optimizer's own instance of a policy.
  template <detail::InstanceOf<P> Policy>
  [[nodiscard]] const Policy& policy() const {
    const auto& own = composition().instances();
    return std::get<const Policy&>(
        std::tie(own.device, own.comm, own.sharding, own.placement, own.scaler, own.norm, own.update, own.observer));
  }

 private:
  using Composition = detail::BoundComposition<P>;

  [[nodiscard]] Composition& composition() const { return static_cast<Composition&>(engine()->context.policies); }

  [[nodiscard]] std::vector<Hyper>& groups(std::size_t index) const {
    if (index < group_count()) return composition().groups();
    throw UsageError(detail::text("unknown group ", index, ": the options have groups 0 to ", group_count() - 1));
  }

  // Each argument is forwarded to every slot, but only the one of its own type takes it.
  // NOLINTBEGIN(bugprone-use-after-move)
  template <class... Given>
  static std::shared_ptr<detail::Composition> compose(const Options& options, Given&&... given) {
    detail::check_instances<P, Given...>();
    using detail::instance;
    return std::make_shared<Composition>(options.groups, [&] {
      return detail::Instances<P>{instance<typename P::Device>(std::forward<Given>(given)...),
                                  instance<typename P::Comm>(std::forward<Given>(given)...),
                                  instance<typename P::Sharding>(std::forward<Given>(given)...),
                                  instance<typename P::Placement>(std::forward<Given>(given)...),
                                  instance<typename P::Scaler>(std::forward<Given>(given)...),
                                  instance<typename P::Norm>(std::forward<Given>(given)...),
                                  instance<typename P::Update>(std::forward<Given>(given)...),
                                  instance<typename P::Observer>(std::forward<Given>(given)...)};
    });
  }
  // NOLINTEND(bugprone-use-after-move)

  static detail::ModelHooks hooks(M& model) {
    using Traits = ModelTraits<M>;
    detail::ModelHooks result{[&model](Manifest& manifest) { Traits::describe(model, manifest); },
                              [&model](ParamId param, std::int64_t offset, std::span<float> out) {
                                Traits::initialize(model, param, offset, out);
                              }};
    if constexpr (requires(const Weights& weights) { Traits::weights_arrived(model, weights); }) {
      result.weights_arrived = [&model](const Weights& weights) { Traits::weights_arrived(model, weights); };
    }
    if constexpr (requires(UnitId unit) { Traits::weights_left(model, unit); }) {
      result.weights_left = [&model](UnitId unit) { Traits::weights_left(model, unit); };
    }
    if constexpr (requires { Traits::weights_changing(model); }) {
      result.weights_changing = [&model] { Traits::weights_changing(model); };
    }
    if constexpr (requires { Traits::detaching(model); }) result.detaching = [&model] { Traits::detaching(model); };
    return result;
  }
};

}  // namespace zerocore
