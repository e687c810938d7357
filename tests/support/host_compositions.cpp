#include "support/runtime_rig.hpp"

// Sharding is chosen by each test, so only the precision, the storages and the rule vary.
const std::vector<harness::Composition>& harness::compositions() {
  using Master [[maybe_unused]] = zc::Config::Master;
  using enum zc::Config::Precision;
  using enum zc::Config::Rule;
  constexpr auto narrow = zc::Config::Sums::as_weights;
  static const std::vector<Composition> all {
    composition_of({}), composition_of({.precision = f16, .sums = narrow, .rule = sgd}),
#if ZEROCORE_EVERY_COMPOSITION
        composition_of({.precision = f32, .rule = sgd}), composition_of({.precision = f32, .rule = adam}),
        composition_of({.sums = narrow, .rule = sgd}), composition_of({.sums = narrow, .master = Master::f32}),
        composition_of({.master = Master::cast_on_gather, .rule = adam}),
        composition_of({.precision = f16, .master = Master::cast_on_gather}),
        composition_of({.sums = narrow, .master = Master::split24, .moments = zc::Config::Moments::compact}),
        composition_of({.master = Master::none}),
        composition_of({.precision = f16, .sums = narrow, .master = Master::cast_on_gather, .rule = lion}),
#endif
  };
  return all;
}
