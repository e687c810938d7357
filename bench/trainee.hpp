#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <random>
#include <span>
#include <stdexcept>
#include <string>

#include <zerocore/zerocore.hpp>

#include "bench/memory_limit.hpp"
#include "bench/ratio.hpp"

namespace bench {

namespace zc = zerocore;

/// bf16 with 16-bit sums.
template <class... Slots>
using Bf16 = zc::Policies<zc::Precision<zc::bf16, zc::bf16>, Slots...>;

/// A model of equal parameters in equal units.
struct Shape {
  std::int64_t elements = 1 << 27;  ///< In each parameter.
  int parameters = 1;               ///< In each unit.
  int units = 1;

  [[nodiscard]] constexpr std::int64_t size() const { return elements * parameters * units; }

  void describe(zc::Manifest& m) const {
    for (int u = 0; u < units; ++u) {
      const zc::UnitId unit = m.add_unit(std::to_string(u));
      for (int p = 0; p < parameters; ++p) m.add(unit, {std::to_string(m.parameter_count()), {elements}});
    }
  }
  static void initialize(zc::ParamId, std::int64_t, std::span<float> out) { std::ranges::fill(out, 0.02F); }
};

inline void require_applied(const zc::StepResult& result) {
  if (!result.applied()) throw std::runtime_error("a step was skipped, so its time means nothing");
}

/// One rank's optimizer, with clipping, and gradients of the framework's own to hand over.
template <class P, class Optimizer = zc::ShardedOptimizer<Shape, P>>
class Trainee {
  using Weight = typename P::Weight;

 public:
  template <class Options = zc::Options<typename P::Update::Hyper>>
  explicit Trainee(Shape shape = {}, const Options& options = {.max_grad_norm = 1.0})
      : shape_(shape), gradients_(shape.size(), Weight{}), optimizer_(shape_, options) {
    std::minstd_rand random;
    std::normal_distribution<float> normal(0, 1e-3F);
    constexpr std::size_t period = 65521;
    for (std::size_t i = 0; i < gradients_.size(); ++i)
      gradients_[i] = i < period ? Weight(normal(random)) : gradients_[i - period];
  }

  /// Seconds from handing over the gradients until the new weights are in place.
  double step() {
    return seconds_of([&] {
      hand_over();
      require_applied(optimizer_.step());
    });
  }

  /// One pass, with `add`.
  void hand_over() {
    zc::Pass pass = optimizer_.begin_pass();
    const auto elements = static_cast<std::size_t>(shape_.elements);
    for (std::size_t unit = 0; unit < optimizer_.manifest().unit_count(); ++unit) {
      zc::Gradients open = pass.open(zc::UnitId(unit));
      for (const zc::ParamId param : optimizer_.manifest().parameters(open.unit())) {
        open.add(param, gradients_.subspan(param.index() * elements, elements));
      }
      open.commit();
    }
    pass.finish();
  }

  /// One pass that writes the first parameter's gradient in its view. Returns the seconds that the commit took.
  double write_in_place() {
    zc::Pass pass = optimizer_.begin_pass();
    zc::Gradients open = pass.open(zc::UnitId(0));
    std::ranges::copy(gradients_.first(static_cast<std::size_t>(shape_.elements)),
                      open.view<Weight>(zc::ParamId(0)).begin());
    const double seconds = seconds_of([&] { open.commit(); });
    pass.finish();
    return seconds;
  }

  Optimizer& optimizer() { return optimizer_; }

 private:
  Shape shape_;
  Array<Weight> gradients_;
  Optimizer optimizer_;
};

/// Measures a trainee against the memory limit. Its bytes per second count the limit's bytes.
template <class P>
void against_the_limit(benchmark::State& state, Trainee<P>& ours) {
  MemoryLimit limit(Shape{}.size());
  compare(
      state, "share_of_limit", [&] { return ours.step(); }, [&] { return seconds_of([&] { limit.run(); }); });
  state.SetBytesProcessed(state.iterations() * Shape{}.size() * MemoryLimit::bytes_per_parameter);
}

/// The benchmark of a whole step on 2^27 parameters, for any policies: BENCHMARK(bench::step<P>)->Apply(in_rounds).
template <class P>
void step(benchmark::State& state) {
  Trainee<P> ours;
  against_the_limit(state, ours);
}

}  // namespace bench
