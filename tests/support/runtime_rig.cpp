#include "support/runtime_rig.hpp"

namespace harness {

Composition composition_of(const zc::Config& config) {
  using C = zc::Config;
  const Format precision = config.precision == C::Precision::bf16  ? Format::bf16
                           : config.precision == C::Precision::f16 ? Format::f16
                                                                   : Format::f32;
  const C::Master master = config.master.value_or(precision == Format::bf16 ? C::Master::split : C::Master::f32);
  const Rule rule = config.rule == C::Rule::adamw  ? Rule::adamw
                    : config.rule == C::Rule::adam ? Rule::adam
                    : config.rule == C::Rule::sgd  ? Rule::sgd
                                                   : Rule::lion;
  Composition composition{
      {precision, config.sums == C::Sums::f32 ? Format::f32 : precision, rule,
       master == C::Master::split || master == C::Master::split24, config.moments == C::Moments::compact,
       master == C::Master::split24 ? 16
       : master == C::Master::none  ? 8
                                    : 24},
      zc::detail::text(to_string(config.precision), ", sums ", to_string(config.sums), ", master ", to_string(master),
                       ", moments ", to_string(config.moments), ", ", to_string(config.rule))};
  composition.make = [config](const Composition& self, const Description& model, const Setup& setup,
                              const zc::ThreadComm& comm) {
    return std::make_unique<RuntimeRig>(self, config, model, setup, comm);
  };
  composition.plan = [config](const Description& description, const Setup& setup) -> zc::MemoryUsage {
    zc::Manifest manifest;
    DescribedModel{description}.describe(manifest);
    return zc::plan(manifest, setup.ranks, with_setup(config, setup), ChosenPlans(setup), ChosenHomes{setup.offload});
  };
  return composition;
}

}  // namespace harness
