#pragma once

#include <concepts>
#include <cstddef>
#include <utility>

// First, so that an error in a policy is not buried under the engine's includes.
#include <zerocore/policies.hpp>

#include <zerocore/binding/bound_composition.hpp>
#include <zerocore/optimizer_base.hpp>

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
      : OptimizerBase(detail::compose<P>(options.groups, std::forward<Instances>(instances)...),
                      detail::settings_of(options), detail::hooks_of(model)) {
    attach(model);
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
  Hyper& group(std::size_t index) { return group_as<Hyper>(index); }
  [[nodiscard]] const Hyper& group(std::size_t index) const { return group_as<Hyper>(index); }
};

}  // namespace zerocore
