#pragma once

#include <concepts>
#include <memory>
#include <string>
#include <utility>

#include <zerocore/zerocore.hpp>

#include "support/described.hpp"
#include "support/rig.hpp"

// Compositions as templates. Each costs seconds to compile; see runtime_rig.hpp for those that cost nothing.

namespace harness {

/// Adds the slots that a Setup fills.
template <class... Slots>
using PoliciesWith =
    zc::Policies<zc::Sharding<ChosenPlans>, zc::Scaler<zc::DynamicScale>, zc::Observer<ChosenObserver>, Slots...>;

template <class Hyper>
Hyper hyper_of(const Group& g) {
  if constexpr (std::same_as<Hyper, zc::Sgd::Hyper>) {
    return {g.lr, g.momentum, g.weight_decay, g.dampening, g.nesterov};
  } else if constexpr (std::same_as<Hyper, zc::Lion::Hyper>) {
    return {g.lr, g.beta1, g.beta2, g.weight_decay};
  } else {
    return {g.lr, g.beta1, g.beta2, g.eps, g.weight_decay};
  }
}

template <class Hyper>
zc::Options<Hyper> options_of(const Setup& setup) {
  return options_of<Hyper>(setup, hyper_of<Hyper>);
}

/// The Rig of a `PoliciesWith<...>`. The instances of its other slots come last.
template <class P>
class RigOf : public Rig {
  using Hyper = typename P::Update::Hyper;

 public:
  template <class... Instances>
  RigOf(const Composition& composition, const Description& description, const Setup& setup, Instances&&... instances)
      : Rig(composition, description),
        optimizer_(described_, options_of<Hyper>(setup), ChosenPlans(setup),
                   zc::DynamicScale(scale_options(setup.scaling)), ChosenObserver{setup.on_event},
                   std::forward<Instances>(instances)...) {}

  zc::ShardedOptimizer<DescribedModel, P>& optimizer() override { return optimizer_; }
  void set_group(std::size_t index, const Group& group) override { optimizer_.group(index) = hyper_of<Hyper>(group); }

 private:
  DescribedModel described_{model()};
  zc::ShardedOptimizer<DescribedModel, P> optimizer_;
};

template <class T>
inline constexpr Format format_of = std::same_as<T, zc::bf16>  ? Format::bf16
                                    : std::same_as<T, zc::f16> ? Format::f16
                                                               : Format::f32;

constexpr Rule rule_of(zc::AdamW) { return Rule::adamw; }
constexpr Rule rule_of(zc::Adam) { return Rule::adam; }
constexpr Rule rule_of(zc::Sgd) { return Rule::sgd; }
constexpr Rule rule_of(zc::Lion) { return Rule::lion; }

/// Describes a `PoliciesWith<...>`. A function that makes its placement from a Setup may follow, for `plan`.
template <class P, class... Placement>
Composition composition_of(std::string name, decltype(Composition::make) make, const Placement&... placement) {
  return {{format_of<typename P::Weight>, format_of<typename P::GradientSum>, rule_of(typename P::Update{}),
           std::same_as<typename P::Master, zc::SplitMaster>, std::same_as<typename P::Moments, zc::CompactMoments>},
          std::move(name),
          Composition{}.tolerance,
          !zc::AcceleratorDevice<typename P::Device>,
          std::move(make),
          [=](const Description& description, const Setup& setup) -> zc::MemoryUsage {
            zc::Manifest manifest;
            DescribedModel{description}.describe(manifest);
            return zc::plan<P>(manifest, setup.ranks, options_of<typename P::Update::Hyper>(setup), ChosenPlans(setup),
                               placement(setup)...);
          }};
}

}  // namespace harness
