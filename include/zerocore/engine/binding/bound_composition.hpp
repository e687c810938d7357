// Makes a Composition of a `Policies<...>`.
#pragma once

#include <concepts>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include <zerocore/engine/binding/composition.hpp>
#include <zerocore/engine/binding/default_kernels.hpp>
#include <zerocore/engine/binding/formats.hpp>
#include <zerocore/engine/binding/instances.hpp>

namespace zerocore::detail {

template <class Rule>
class BoundUpdate final : public UpdateBy<Rule> {
 public:
  BoundUpdate(Rule& rule, std::vector<typename Rule::Hyper> groups) : rule_(rule), groups_(std::move(groups)) {}

  PolicyState state() override { return state_of("Update", rule_); }
  [[nodiscard]] std::size_t group_count() const override { return groups_.size(); }
  void* groups() override { return groups_.data(); }
  std::vector<Field> group_fields(std::size_t group) override { return fields_of(groups_[group]); }

  [[nodiscard]] typename Rule::Coefficients prepare(std::size_t group, std::int64_t step) const override {
    return std::as_const(rule_).prepare({groups_[group], step});
  }

 private:
  Rule& rule_;
  std::vector<typename Rule::Hyper> groups_;
};

template <class P, class Weight, class Sum>
ChunkCode trainable_code([[maybe_unused]] typename P::Device& device, const UpdateBy<typename P::Update>& rule) {
  using Device = typename P::Device;
  using View = StateView<Weight, MasterOf<Weight, typename P::Master>, typename P::Moments>;
  ChunkCode code{std::make_unique<BoundCodec<View>>(), nullptr,
                 std::make_unique<BoundStateKernels<void, View, typename P::Update>>(rule)};
  if constexpr (Accelerator<Device>) {  // Gradients are only ever summed where the model computes.
    code.gradients = std::make_unique<BoundGradientKernels<Device, Weight, Sum>>(&device);
    code.state = std::make_unique<OnEitherProcessor>(
        std::move(code.state), std::make_unique<BoundStateKernels<Device, View, typename P::Update>>(rule, &device));
  } else {
    code.gradients = std::make_unique<BoundGradientKernels<void, Weight, Sum>>();
  }
  return code;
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
  c->arithmetic = std::make_shared<Arithmetic>(
      Arithmetic{formats_of<P>(),
                 trainable_code<P, Weight, typename P::GradientSum>(device->device(), *rule),
                 trainable_code<P, float, float>(device->device(), *rule),
                 {std::make_unique<BoundCodec<StateView<Weight, WeightsAreMaster, Fp32Moments>>>()}});
  return c;
}
// NOLINTEND(bugprone-use-after-move)

}  // namespace zerocore::detail
