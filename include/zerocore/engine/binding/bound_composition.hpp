// Makes a Composition of a `Policies<...>`.
#pragma once

#include <concepts>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include <zerocore/engine/binding/bound_update.hpp>
#include <zerocore/engine/binding/composition.hpp>
#include <zerocore/engine/binding/default_kernels.hpp>
#include <zerocore/engine/binding/formats.hpp>
#include <zerocore/engine/binding/instances.hpp>

namespace zerocore::detail {

template <class P, class Weight, class Sum, class Rule>
ChunkCode trainable_code([[maybe_unused]] typename P::Device& device, const BoundRule<Rule>& rule) {
  using Device = typename P::Device;
  using View = StateView<Weight, MasterOf<Weight, typename P::Master>, typename P::Moments>;
  ChunkCode code{std::make_unique<BoundCodec<View>>(), std::make_unique<BoundGradientKernels<void, Weight, Sum>>(),
                 std::make_unique<BoundStateKernels<void, View, Rule>>(rule)};
  if constexpr (AcceleratorDevice<Device>) {
    add_gpu_kernels(code, std::make_unique<BoundGradientKernels<Device, Weight, Sum>>(&device),
                    std::make_unique<BoundStateKernels<Device, View, Rule>>(rule, &device));
  }
  return code;
}

template <class P>
Arithmetic arithmetic_of(typename P::Device& device, const BoundUpdate<typename P::Update>& update, Formats formats) {
  using Weight = typename P::Weight;
  Arithmetic arithmetic{std::move(formats)};
  arithmetic.untrainable.codec = std::make_unique<BoundCodec<StateView<Weight, WeightsAreMaster, Fp32Moments>>>();
  for_each_rule(update.update(), [&]<class Rule>(const Rule& rule) {
    const auto bound = std::make_shared<BoundRule<Rule>>(
        rule, [&update](std::size_t group) { return update.template settings<Rule>(group); });
    arithmetic.rules.push_back({bound, trainable_code<P, Weight, typename P::GradientSum>(device, *bound),
                                trainable_code<P, float, float>(device, *bound)});
    if constexpr (MatrixRule<Rule>) {
      using Gpu = std::conditional_t<AcceleratorDevice<typename P::Device>, typename P::Device, void>;
      arithmetic.make_matrix_kernels = [&device] { return make_matrix_kernels<Gpu>(&device); };
    }
  });
  return arithmetic;
}

template <class Policy, class... All>
constexpr std::size_t position_among() {
  std::size_t position = 0;
  static_cast<void>(((std::same_as<Policy, All> || ++position == 0) || ...));
  return position;
}

/// When `compose` binds a policy.
template <class Policy, class P>
inline constexpr std::size_t turn_of =
    position_among<Policy, typename P::Device, typename P::Comm, typename P::Sharding, typename P::Placement,
                   typename P::Scaler, typename P::Norm, typename P::Update, typename P::Observer>();

// Each argument is forwarded to every slot, but only the one of its own type takes it.
// NOLINTBEGIN(bugprone-use-after-move)
template <class P, class... Given>
std::shared_ptr<Composition> compose(const std::vector<typename P::Update::Hyper>& groups, Given&&... given) {
  check_instances<P, Given...>();
  using Weight = typename P::Weight;
  auto c = std::make_shared<Composition>();
  const auto device =
      c->bind<BoundHardware>([&] { return instance<typename P::Device>(std::forward<Given>(given)...); });
  c->hardware = device;
  c->transport = c->bind<BoundTransport>([&] { return instance<typename P::Comm>(std::forward<Given>(given)...); });
  c->sharding = c->bind<BoundSharding>([&] { return instance<typename P::Sharding>(std::forward<Given>(given)...); });
  c->placement =
      c->bind<BoundPlacement>([&] { return instance<typename P::Placement>(std::forward<Given>(given)...); });
  c->scaler = c->bind<BoundScaler>([&] { return instance<typename P::Scaler>(std::forward<Given>(given)...); });
  c->norm = c->bind<BoundNorm>([&] { return instance<typename P::Norm>(std::forward<Given>(given)...); });
  const auto rule =
      c->bind<BoundUpdate>([&] { return instance<typename P::Update>(std::forward<Given>(given)...); }, groups);
  c->update = rule;
  if constexpr (!std::same_as<typename P::Observer, NoObserver>) {
    c->listener = c->bind<BoundListener>([&] { return instance<typename P::Observer>(std::forward<Given>(given)...); });
  }

  c->precision = data_type<Weight>;
  c->master_storage = type_name<MasterOf<Weight, typename P::Master>>();
  c->moment_storage = type_name<typename P::Moments>();
  c->arithmetic = std::make_shared<Arithmetic>(arithmetic_of<P>(device->device(), *rule, formats_of<P>(groups)));
  return c;
}
// NOLINTEND(bugprone-use-after-move)

}  // namespace zerocore::detail
