// State that would become infinite or NaN is named by the call that would make it so.
#include <zerocore/optimizer_base.hpp>

#include "engine/fixtures.hpp"

namespace harness {
namespace {

TEST_CASE("a step that leaves non-finite weights throws on all ranks, names them, and can be repaired") {
  for_each_stage({1, 3}, [](const Composition& composition, Setup& setup) {
    const bool divides = composition.rule == Rule::adamw || composition.rule == Rule::adam;
    setup.options.groups = {{.lr = 0.01}, divides ? Group{.eps = 0} : Group{.lr = 1e39}};
    Description model = sized_model({300, 301});
    model.tensors[1].group = 1;
    run(composition, model, setup, [&](Rig& rig) {
      Values gradient(301, 1);
      gradient.back() = 0;
      rig.give(0, Values(300, 1));
      rig.give(1, gradient);
      check_throws<zc::TrainingStalled>([&] { rig.step(); }, {"was applied", "NaN weights in 'p1'."});
      CHECK(rig.step_count(0) == 1);
      rig.write(1, Values(301, 2));
      rig.give(0, Values(300, 1));
      CHECK(rig.step().applied());
    });
  });
}

TEST_CASE("padding that becomes NaN is no weight") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    setup.options.groups = {{.eps = 0}};
    run(composition, sized_model({3, 131}), setup, [](Rig& rig) {
      rig.give(0, Values(3, 1));
      rig.give(1, Values(131, 1));
      CHECK(rig.step().applied());
    });
  });
}

TEST_CASE("write refuses what is not finite, but for an untrainable mask's infinities") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    Description model = sized_model({200, 2});
    model.tensors[1].trainable = false;
    run(composition, model, setup, [](Rig& rig) {
      const auto before = bits_of(rig);
      for (const float bad : {not_a_number, -infinity}) {
        Values values(200, 1);
        values[137] = bad;
        check_throws([&] { rig.write(0, values); }, {"element 137", "'p0'", "must be finite"});
      }
      check_throws([&] { rig.write(1, Values{0, not_a_number}); }, {"element 1", "'p1'"});
      CHECK(bits_of(rig) == before);
      rig.write(1, Values{0, -infinity});
      CHECK(rig.weights(1) == Values{0, -infinity});
    });
  });
}

TEST_CASE("a finite gradient whose square is not finite skips the step by name, unless it is clipped") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    if (composition.precision == Format::f16 || (composition.rule != Rule::adamw && composition.rule != Rule::adam))
      return;
    for (const bool clips : {false, true}) {
      if (clips) setup.options.max_grad_norm = 1;
      run(composition, sized_model({300, 301}), setup, [&](Rig& rig) {
        Values gradient(301, 1);
        gradient.back() = 1e22F;
        rig.give(0, Values(300, 1));
        rig.give(1, gradient);
        const zc::StepResult step = rig.step();
        CHECK(step.applied() == clips);
        CHECK(indices(step.non_finite()) == (clips ? Indices{} : Indices{1}));
        CHECK(rig.optimizer().read_moment(zc::ParamId(1), "exp_avg_sq").back() < 1);
      });
    }
  });
}

}  // namespace
}  // namespace harness
