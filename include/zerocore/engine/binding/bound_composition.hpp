#pragma once

#include <concepts>
#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <zerocore/engine/binding/composition.hpp>

namespace zerocore::detail {

/// A type's name, as the compiler spells it.
template <class T>
constexpr std::string_view type_name() {
  constexpr std::string_view signature = __PRETTY_FUNCTION__;
  constexpr std::size_t begin = signature.find("T = ") + 4;
  return signature.substr(begin, std::min(signature.find(';', begin), signature.size() - 1) - begin);
}

/// Float weights are their own masters.
template <class P>
using MasterOf = std::conditional_t<std::same_as<typename P::Weight, float>, WeightsAreMaster, typename P::Master>;

/// What a `Policies<...>` keeps for each element.
template <class P>
struct FormatsOf {
  template <class Sum, class Master>
  static constexpr ChunkFormat trainable{data_type<Sum>,
                                         size_or_zero<typename Master::Element>,
                                         size_or_zero<typename P::Moments::Element>,
                                         size_or_zero<typename ScaleOf<typename P::Moments>::Type>,
                                         granule_of<typename P::Moments>,
                                         static_cast<int>(P::Update::moments.size()),
                                         keeps_weights<Master>};

  static constexpr Formats value{data_type<typename P::Weight>, trainable<typename P::GradientSum, MasterOf<P>>,
                                 trainable<float, WeightsAreMaster>};
};

/// The policies that are values.
template <class P>
struct Instances {
  typename P::Device device;
  typename P::Comm comm;
  typename P::Sharding sharding;
  typename P::Placement placement;
  typename P::Scaler scaler;
  typename P::Norm norm;
  typename P::Update update;
  typename P::Observer observer;
};

/// Owns the instances of a `Policies<...>`, and answers the engine from them.
template <class P>
class BoundComposition final : public Composition {
  using Rule = typename P::Update;
  using Weight = typename P::Weight;

 public:
  using Hyper = typename Rule::Hyper;

  /// `make()` gives the instances.
  template <class Make>
  BoundComposition(std::vector<Hyper> groups, const Make& make) : own_(make()), groups_(std::move(groups)) {
    if constexpr (requires { own_.norm.peers(); }) {
      using Second = std::remove_reference_t<decltype(own_.norm.peers())>;
      norm_transport_ = std::make_unique<BoundTransport<Second>>(own_.norm.peers());
    }
  }

  Instances<P>& instances() { return own_; }
  std::vector<Hyper>& groups() { return groups_; }

  Hardware& hardware() override { return hardware_; }
  Transport& transport() override { return transport_; }
  Listener* listener() override { return std::same_as<typename P::Observer, NoObserver> ? nullptr : &listener_; }

  [[nodiscard]] Formats formats() const override { return FormatsOf<P>::value; }

  Codec& codec(const Chunk& chunk) override {
    if (chunk.type == DataType::f32) return fp32_codec_;
    return chunk.trainable ? static_cast<Codec&>(mixed_codec_) : untrainable_codec_;
  }

  ChunkKernels& kernels(const Chunk& chunk) override {
    return chunk.type == DataType::f32 ? static_cast<ChunkKernels&>(fp32_) : mixed_;
  }

  [[nodiscard]] std::span<const Moment> moments() const override { return Rule::moments; }
  [[nodiscard]] std::size_t group_count() const override { return groups_.size(); }
  std::vector<Field> group_fields(std::size_t group) override { return fields_of(groups_[group]); }

  void try_group(std::size_t group, std::int64_t step) const override {
    static_cast<void>(own_.update.prepare({groups_[group], step}));
  }

  ZEROCORE_DETAIL_RARE std::vector<PolicyState> policy_states() override {
    return {state("Scaler", own_.scaler, true),
            state("Norm", own_.norm, true),
            state("Update", own_.update, true),
            state("Placement", own_.placement, false),
            {"master storage", type_name<MasterOf<P>>(), {}, true},
            {"moment storage", type_name<typename P::Moments>(), {}, true}};
  }

  [[nodiscard]] ShardPlan shard(const ShardContext& chunk) const override { return own_.sharding.plan(chunk); }

  Memory place(const ChunkInfo& chunk) override { return own_.placement.place(chunk); }
  [[nodiscard]] bool placement_adapts() const override { return rebalances || evicts; }

  [[nodiscard]] std::optional<std::int64_t> device_budget() const override {
    if constexpr (requires { own_.placement.budget(); }) return own_.placement.budget();
    return std::nullopt;
  }

  std::vector<ChunkMove> rebalance([[maybe_unused]] const PlacementContext& context) override {
    if constexpr (rebalances) return own_.placement.rebalance(context);
    return {};
  }

  std::optional<std::size_t> evict([[maybe_unused]] const PlacementContext& context) override {
    if constexpr (evicts) return own_.placement.evict(context);
    return std::nullopt;
  }

  [[nodiscard]] float scale() const override { return own_.scaler.scale(); }

  bool update_scale(const ScaleFeedback& feedback) override {
    const float before = scale();
    own_.scaler.update(feedback);
    bool may_cure = scale() < before;
    if constexpr (requires { own_.scaler.can_back_off(); }) may_cure = may_cure || own_.scaler.can_back_off();
    return may_cure;
  }

  [[nodiscard]] double norm_of(const GradientPiece& piece) const override { return own_.norm.measure(piece); }
  [[nodiscard]] double combine_norms(double a, double b) const override { return own_.norm.combine(a, b); }
  [[nodiscard]] double finish_norm(double total) const override { return own_.norm.finish(total); }
  Transport* norm_transport() override { return norm_transport_.get(); }

 private:
  template <class W, class Sum, class Master>
  using Kernels = BoundKernels<typename P::Device, W, Sum, Master, typename P::Moments, Rule>;
  using Mixed = Kernels<Weight, typename P::GradientSum, MasterOf<P>>;
  using Fp32 = Kernels<float, float, WeightsAreMaster>;

  static constexpr bool rebalances = requires(typename P::Placement & placement, const PlacementContext& context) {
    placement.rebalance(context);
  };
  static constexpr bool evicts = requires(typename P::Placement & placement, const PlacementContext& context) {
    placement.evict(context);
  };

  template <class Policy>
  static PolicyState state(std::string_view slot, Policy& policy, bool same_on_all_ranks) {
    return {slot, type_name<Policy>(), fields_of(policy), same_on_all_ranks, settings_of(policy)};
  }

  Instances<P> own_;
  std::vector<Hyper> groups_;
  BoundHardware<typename P::Device> hardware_{own_.device};
  BoundTransport<typename P::Comm> transport_{own_.comm};
  BoundListener<typename P::Observer> listener_{own_.observer};
  std::unique_ptr<Transport> norm_transport_;
  Mixed mixed_{own_.device, own_.update, groups_};
  Fp32 fp32_{own_.device, own_.update, groups_};
  BoundCodec<typename Mixed::View> mixed_codec_;
  BoundCodec<typename Fp32::View> fp32_codec_;
  BoundCodec<StateView<Weight, WeightsAreMaster, typename P::Moments>> untrainable_codec_;
};

}  // namespace zerocore::detail
