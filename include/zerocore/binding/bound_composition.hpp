// Makes a Composition of a `Policies<...>`.
#pragma once

#include <concepts>
#include <type_traits>
#include <utility>
#include <vector>

#include <zerocore/binding/bound_update.hpp>
#include <zerocore/binding/composition.hpp>
#include <zerocore/binding/default_bindings.hpp>
#include <zerocore/binding/default_kernels.hpp>
#include <zerocore/binding/formats.hpp>
#include <zerocore/binding/instances.hpp>
#include <zerocore/matrices/products.hpp>

namespace zerocore::detail {

template <class P, class Weight, class Sum, class Rule>
ChunkCode trainable_code(Composition& c, [[maybe_unused]] typename P::Device& device, const BoundRule<Rule>& rule) {
  using Device = typename P::Device;
  using View = StateView<Weight, MasterOf<Weight, typename P::Master>, typename P::Moments>;
  ChunkCode code{c.make<BoundCodec<View>>(), c.make<BoundGradientKernels<void, Weight, Sum>>(),
                 c.make<BoundStateKernels<void, View, Rule>>(rule)};
  if constexpr (AcceleratorDevice<Device>) {
    add_gpu_kernels(c, code, c.make<BoundGradientKernels<Device, Weight, Sum>>(&device),
                    c.make<BoundStateKernels<Device, View, Rule>>(rule, &device));
    if constexpr (requires { device.template algorithms<View>(c); })
      code.algorithms = device.template algorithms<View>(c);
  }
  return code;
}

/// <zerocore/muon.hpp> defines it, so other programs compile nothing that works on whole matrices.
template <class Gpu>
class BoundMatrixPhaseFactory;

template <class Rule, class Device>
void add_matrices(Composition& c, Device& device) {
  using Gpu = std::conditional_t<AcceleratorDevice<Device>, Device, void>;
  constexpr bool included = requires { sizeof(Products<Gpu>) + sizeof(Rule); };
  static_assert(included,
                "A MatrixRule needs a library for its products: include <zerocore/muon.hpp>, and link zerocore::muon. "
                "For HostDevice in a file that nvcc compiles, include <zerocore/matrices/onednn.hpp> too. "
                "No accelerator but CudaDevice has such a library.");
  if constexpr (included) c.arithmetic->matrices = c.make<BoundMatrixPhaseFactory<Gpu>>(&device);
}

template <class P>
void add_arithmetic(Composition& c, typename P::Device& device, const BoundUpdate<typename P::Update>& update) {
  using Weight = typename P::Weight;
  c.arithmetic->untrainable.codec = c.make<BoundCodec<StateView<Weight, WeightsAreMaster, Fp32Moments>>>();
  for_each_rule(update.update(), [&]<class Rule>(const Rule& rule) {
    auto* const bound =
        c.make<BoundRule<Rule>>(rule, &update, &BoundUpdate<typename P::Update>::template settings<Rule>);
    c.arithmetic->rules.push_back({bound, trainable_code<P, Weight, typename P::GradientSum>(c, device, *bound),
                                   trainable_code<P, float, float>(c, device, *bound)});
    if constexpr (MatrixRule<Rule>) add_matrices<Rule>(c, device);
  });
}

// Each argument is forwarded to every slot, but only the one of its own type takes it.
// NOLINTBEGIN(bugprone-use-after-move)
template <class P, class... Given>
Composition compose(const std::vector<typename P::Update::Hyper>& groups, Given&&... given) {
  check_instances<P, Given...>();
  using Weight = typename P::Weight;
  Composition c;
  auto* const device =
      c.bind<BoundHardware>([&] { return instance<typename P::Device>(std::forward<Given>(given)...); });
  c.hardware = device;
  c.transport = c.bind<BoundTransport>([&] { return instance<typename P::Comm>(std::forward<Given>(given)...); });
  c.sharding = c.bind<BoundSharding>([&] { return instance<typename P::Sharding>(std::forward<Given>(given)...); });
  c.placement = c.bind<BoundPlacement>([&] { return instance<typename P::Placement>(std::forward<Given>(given)...); });
  c.scaler = c.bind<BoundScaler>([&] { return instance<typename P::Scaler>(std::forward<Given>(given)...); });
  c.norm = c.bind<BoundNorm>([&] { return instance<typename P::Norm>(std::forward<Given>(given)...); });
  auto* const rule =
      c.bind<BoundUpdate>([&] { return instance<typename P::Update>(std::forward<Given>(given)...); }, groups);
  c.update = rule;
  c.listener = c.bind<BoundListener>([&] { return instance<typename P::Observer>(std::forward<Given>(given)...); });
  c.is_observed = !std::same_as<typename P::Observer, NoObserver>;

  c.precision = data_type<Weight>;
  c.master_storage = type_name<MasterOf<Weight, typename P::Master>>();
  c.moment_storage = type_name<typename P::Moments>();
  c.arithmetic = c.make<Arithmetic>(Arithmetic{formats_of<P>(groups)});
  add_arithmetic<P>(c, device->device(), *rule);
  return c;
}
// NOLINTEND(bugprone-use-after-move)

}  // namespace zerocore::detail
