#pragma once

#include <string>
#include <vector>

#include <zerocore/model/manifest.hpp>
#include <zerocore/scaler/dynamic_scale.hpp>

#include "support/setup.hpp"

// A Description and a Setup as the library takes them.

namespace harness {

/// The Model of a Description.
struct DescribedModel {
  const Description& description;

  void describe(zc::Manifest& manifest) const {
    if (description.pipeline_stages) manifest.set_pipeline_stages(*description.pipeline_stages);
    for (std::size_t unit = 0, units = description.units(); unit < units; ++unit) {
      zc::UnitOptions options;
      if (unit < description.owners.size() && !description.owners[unit].empty())
        options.ranks = description.owners[unit];
      manifest.add_unit("unit" + std::to_string(unit), options);
    }
    for (const Tensor& t : description.tensors) {
      const int index = t.parts > 1 ? description.part_of(manifest.parameter_count(), description.rank) : 0;
      const zc::ParamId id = manifest.add(zc::UnitId(t.unit), {t.name,
                                                               t.shape,
                                                               t.group,
                                                               t.trainable,
                                                               t.keep_fp32,
                                                               {},
                                                               {t.axis, t.parts, index, t.segments, t.axis},
                                                               t.sum_over_parts});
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

inline zc::DynamicScale::Options scale_options(const Scaling& s) {
  return {s.initial, s.growth, s.backoff, s.interval, s.hysteresis, s.min, s.max};
}

/// `convert` turns a Group into a `Hyper`.
template <class Hyper, class Convert>
zc::Options<Hyper> options_of(const Setup& setup, const Convert& convert) {
  // The binding stops compiling when an option is added, so that none is left behind.
  const auto& [groups, clip, chunk, prefetch, threads, timeout, skips, missing, overlap, instructions, seed, stochastic,
               average_decay, fp32_matrices, defer_update, ranks_per_node, gradient_bits, weight_bits] = setup.options;
  zc::Options<Hyper> options{
      {},           clip,           chunk,         prefetch,   threads,    timeout,       skips,
      missing,      overlap,        instructions,  seed,       stochastic, average_decay, fp32_matrices,
      defer_update, ranks_per_node, gradient_bits, weight_bits};
  for (const Group& group : groups) options.groups.push_back(convert(group));
  return options;
}

}  // namespace harness
