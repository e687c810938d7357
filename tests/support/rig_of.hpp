#pragma once

#include <concepts>
#include <memory>
#include <string>
#include <utility>

#include <zerocore/zerocore.hpp>

#include "support/rig.hpp"

// For the files that define compositions(). Each composition costs seconds to compile.

namespace harness {

/// The Model of a Description.
struct DescribedModel {
  const Description& description;

  void describe(zc::Manifest& manifest) const {
    for (std::size_t unit = 0, units = description.units(); unit < units; ++unit) {
      manifest.add_unit("unit" + std::to_string(unit));
    }
    for (const Tensor& t : description.tensors) {
      const zc::ParamId id = manifest.add(zc::UnitId(t.unit), {t.name, t.shape, t.group, t.trainable, t.keep_fp32});
      for (const std::string& alias : t.aliases) manifest.alias(alias, id);
    }
  }

  void initialize(zc::ParamId param, std::int64_t offset, std::span<float> out) const {
    for (float& value : out) value = description.initial(param.index(), static_cast<std::size_t>(offset++));
  }
};

struct ChosenPlans {
  zc::ShardPlan usual;
  std::vector<zc::ShardPlan> by_unit;

  explicit ChosenPlans(const Setup& setup) : usual(setup.plan), by_unit(setup.unit_plans) {}

  [[nodiscard]] zc::ShardPlan plan(const zc::ShardContext& chunk) const {
    return chunk.unit.index() < by_unit.size() ? by_unit[chunk.unit.index()] : usual;
  }
};

struct ChosenObserver {
  decltype(Setup::on_event) hear;

  void begin(const zc::Event& event) const { hear ? hear(event, true) : void(); }
  void end(const zc::Event& event) const { hear ? hear(event, false) : void(); }
};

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
  // The binding stops compiling when an option is added, so that none is left behind.
  const auto& [groups, clip, chunk, prefetch, threads, timeout, skips, missing, overlap, instructions] = setup.options;
  zc::Options<Hyper> options{{}, clip, chunk, prefetch, threads, timeout, skips, missing, overlap, instructions};
  for (const Group& group : groups) options.groups.push_back(hyper_of<Hyper>(group));
  return options;
}

/// The Rig of a `PoliciesWith<...>`. The instances of its other slots come last.
template <class P>
class RigOf : public Rig {
  using Hyper = typename P::Update::Hyper;

 public:
  template <class... Instances>
  RigOf(const Composition& composition, const Description& description, const Setup& setup, Instances&&... instances)
      : Rig(composition, description),
        optimizer_(described_, options_of<Hyper>(setup), ChosenPlans(setup), scaler_of(setup.scaling),
                   ChosenObserver{setup.on_event}, std::forward<Instances>(instances)...) {}

  zc::ShardedOptimizer<DescribedModel, P>& optimizer() override { return optimizer_; }
  void set_group(std::size_t index, const Group& group) override { optimizer_.group(index) = hyper_of<Hyper>(group); }

 private:
  static zc::DynamicScale scaler_of(const Scaling& s) {
    return zc::DynamicScale({s.initial, s.growth, s.backoff, s.interval, s.hysteresis, s.min, s.max});
  }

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

/// Describes a `PoliciesWith<...>`. An instance of its placement may follow, for `plan`.
template <class P, class... Placement>
Composition composition_of(std::string name, decltype(Composition::make) make, Placement... placement) {
  constexpr bool int8 = std::same_as<typename P::Moments, zc::Int8Moments>;
  return {{format_of<typename P::Weight>, format_of<typename P::GradientSum>, rule_of(typename P::Update{}),
           std::same_as<typename P::Master, zc::SplitMaster>, int8},
          std::move(name),
          Composition{}.tolerance,
          !zc::detail::Accelerator<typename P::Device>,
          std::move(make),
          [=](const Description& description, const Setup& setup) -> zc::MemoryUsage {
            zc::Manifest manifest;
            DescribedModel{description}.describe(manifest);
            return zc::plan<P>(manifest, setup.ranks, options_of<typename P::Update::Hyper>(setup), ChosenPlans(setup),
                               placement...);
          }};
}

}  // namespace harness
