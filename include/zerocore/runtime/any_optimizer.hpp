#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include <zerocore/forecast.hpp>
#include <zerocore/hook_checks.hpp>
#include <zerocore/layout/plan_result.hpp>
#include <zerocore/optimizer_base.hpp>
#include <zerocore/runtime/config.hpp>
#include <zerocore/sharding/shard_strategy.hpp>

namespace zerocore {

/// A group's settings in an AnyOptimizer. Those that its rule does not have are 0, and a step refuses any other value.
struct AnyHyper {
  double lr = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  double ns_a = 0;
  double ns_b = 0;
  double ns_c = 0;
  int ns_steps = 0;
  bool match_rms_adamw = false;
  bool polar_express = false;
  double min_coeff = 0;
  double max_coeff = 0;
  bool debias_moments = false;
  bool debias_rate = false;
  bool eps_inside_sqrt = false;
};

namespace detail::runtime {

/// The caller's own policies. The Config fills the slots that they leave empty.
struct Given {
  Composition policies;
  bool moves_device_memory = false;

  template <class Instance>
  void add(Instance&& instance) {
    using T = std::remove_cvref_t<Instance>;
    const auto make = [&]() -> T { return std::forward<Instance>(instance); };
    Composition& c = policies;
    if constexpr (Communicator<T>) {
      static_assert(check_comm_hooks<T>());
      fill(c.transport, c.bind<BoundTransport>(make));
      moves_device_memory = requires { requires T::moves_device_memory; };
    } else if constexpr (EventObserver<T>) {
      fill(c.listener, c.bind<BoundListener>(make));
      c.is_observed = true;
    } else if constexpr (ShardStrategy<T>) {
      fill(c.sharding, c.bind<BoundSharding>(make));
    } else if constexpr (PlacementPolicy<T>) {
      static_assert(check_placement_hooks<T>());
      fill(c.placement, c.bind<BoundPlacement>(make));
    } else if constexpr (LossScaler<T>) {
      static_assert(check_scaler_hooks<T>());
      fill(c.scaler, c.bind<BoundScaler>(make));
    } else if constexpr (NormReducer<T>) {
      static_assert(check_norm_hooks<T>());
      fill(c.norm, c.bind<BoundNorm>(make));
    } else {
      static_assert(
          ComputeDevice<T> && !HasOwnMemory<T>,
          "AnyOptimizer takes a communicator, an observer, a shard strategy, a placement, a scaler, a norm or "
          "a device in host memory. The GPU, the storages and the rule are chosen in the Config.");
      fill(c.hardware, c.bind<BoundHardware>(make));
    }
  }

 private:
  template <class Slot, class Bound>
  static void fill(Slot*& slot, Bound* bound) {
    if (slot) throw UsageError("AnyOptimizer was given two policies for one slot");
    slot = bound;
  }
};

struct Composed {
  Composition policies;
  ModelHooks model;
  const deepspeed::Groups* file_groups = nullptr;  ///< The policies own it. Null if the Config has no DeepSpeed file.
};

Composed compose(const Config& config, Given given, const ModelHooks& model);
Plan plan(const Manifest& manifest, int ranks, const Config& config, Given given);

template <class... Instances>
Given given(Instances&&... instances) {
  Given all;
  (all.add(std::forward<Instances>(instances)), ...);
  return all;
}

}  // namespace detail::runtime

/// An optimizer whose policies a Config chooses. It runs the same kernels as a ShardedOptimizer, and has the same
/// calls.
class AnyOptimizer : public OptimizerBase {
 public:
  /// All ranks construct theirs together. A communicator and an observer may follow the Config, in any order. So may a
  /// shard strategy, placement, scaler, norm or host device of your own, which then replaces the Config's.
  ///
  /// On GPUs, a host communicator such as MpiComm is wrapped in an NcclComm.
  template <Model M, class... Instances>
  explicit AnyOptimizer(M& model, const Config& config = {}, Instances&&... instances)
      : AnyOptimizer(detail::runtime::compose(config, detail::runtime::given(std::forward<Instances>(instances)...),
                                              detail::hooks_of(model)),
                     detail::settings_of(config.options)) {
    static_assert(detail::check_model_hooks<M>());
    attach(model);
  }

  /// A group's settings, to change between steps, on all ranks alike. The reference is valid for good.
  AnyHyper& group(std::size_t index) { return group_as<AnyHyper>(index); }
  [[nodiscard]] const AnyHyper& group(std::size_t index) const { return group_as<AnyHyper>(index); }

  /// Gives each group its rate under a file's schedule, after that many applied steps. The optimizer's Config must have
  /// been read from a DeepSpeed file, though it need not be this one.
  void set_learning_rates(const DeepSpeedFile& file, std::int64_t applied_steps);

 private:
  AnyOptimizer(detail::runtime::Composed&& composed, const detail::Settings& settings)
      : OptimizerBase(std::move(composed.policies), settings, composed.model), file_groups_(composed.file_groups) {}

  [[nodiscard]] double rate_among_all(std::size_t group, double rate) const override;
  void check_rate_alone(std::size_t group, double rate) const override;

  const detail::deepspeed::Groups* file_groups_;
};

/// What each of `ranks` ranks would hold and send under a Config. It needs no GPU, nor the Config's kernels. A shard
/// strategy or a placement of your own may follow. The Config's type is a parameter only so that `{}` is not taken for
/// one.
template <std::same_as<Config> C, class... Instances>
[[nodiscard]] Plan plan(const Manifest& manifest, int ranks, const C& config, const Instances&... instances) {
  return detail::runtime::plan(manifest, ranks, config, detail::runtime::given(instances...));
}

/// `base`, with the stage, the placement and the `defer_update` whose forecast is the fastest that fits. Nothing if
/// none fits. It leaves the precision and the storages as they are, since those change what is learnt.
[[nodiscard]] std::optional<Config> best_config(const Manifest& manifest, int ranks, const Config& base,
                                                const MachineSpec& machine, const Workload& work = {});

}  // namespace zerocore
