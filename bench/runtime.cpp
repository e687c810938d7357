// A step of an AnyOptimizer against the same step of the template.

#include <zerocore/runtime.hpp>

#include "bench/trainee.hpp"

namespace bench {
namespace {

/// Its kernels are compiled here, and not taken from the library.
struct OwnAdamW : zc::AdamW {};

void any_optimizer_against_template(benchmark::State& state, Shape shape) {
  Trainee<zc::Policies<>, zc::AnyOptimizer> chosen(shape, zc::Config{.options = {.max_grad_norm = 1.0}});
  Trainee<zc::Policies<zc::Update<OwnAdamW>>> composed(shape);
  compare(
      state, "relative_speed", [&] { return chosen.step(); }, [&] { return composed.step(); });
}
BENCHMARK_CAPTURE(any_optimizer_against_template, one_parameter, Shape{})->Apply(in_rounds);
BENCHMARK_CAPTURE(any_optimizer_against_template, small_parameters, Shape{1000, 100, 100})->Apply(in_rounds);

}  // namespace
}  // namespace bench
