#include "engine/fixtures.hpp"

namespace harness {
namespace {

TEST_CASE("a mean or a norm that fits is found, though the sum or the squares would not fit in f16") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    run(composition, sized_model({1, 4}), setup, [&](Rig& rig) {
      rig.give(0, Values{40000});
      CHECK(rig.step().grad_norm() == round_to(composition.precision, 40000));
      rig.give(1, Values(4, 2500));
      CHECK(rig.step().grad_norm() == 2 * round_to(composition.precision, 2500));
    });
  });
}

TEST_CASE("the norm is right at both ends of float's range, and clips what it finds") {
  const Description model{{{.name = "w", .shape = {400}, .keep_fp32 = true}}};
  for_each_stage({1, 3}, [&](const Composition& composition, Setup& setup) {
    setup.options.max_grad_norm = 1;
    run_twins(composition, model, setup, [](Twin& twin) {
      for (const float size : {3e38F, 1e25F, 1e-30F}) {
        twin.pass({}, [&](int, std::size_t, Values& gradient) { gradient.assign(400, size); });
        CHECK(twin.step().grad_norm() / size == doctest::Approx(20));
      }
    });
  });
}

TEST_CASE("the gradient factor and the loss scale are taken out before the norm") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    setup.scaling.initial = setup.scaling.max = 8;
    setup.options.max_grad_norm = 0.5;
    run_twins(composition, sized_model({2}), setup, [](Twin& twin) {
      twin.pass({}, [](int, std::size_t, Values& gradient) { gradient = {8 * 3, 8 * 4}; });
      const zc::StepResult result = twin.step({.gradient_factor = 0.25});
      CHECK(result.grad_norm() == 1.25);
      CHECK(result.loss_scale() == 8);
    });
  });
}

void check_diagnostics(const Composition& composition, Setup setup) {
  setup.scaling.initial = setup.scaling.max = 4;
  run(composition, sized_model({800, 100, 50}), setup, [&](Rig& rig) {
    Values sparse(800, 4);
    for (std::size_t i = 0; i < sparse.size(); i += 2) sparse[i] = i % 4 == 0 ? -1e-9F : 0;
    rig.give(0, sparse);
    rig.give(1, Values(100, -12));
    const zc::StepResult result = rig.step({.diagnostics = rig.rank() == 0});
    const double zeros = composition.precision == Format::f16 ? 400 : 200;  // only f16 loses 1e-9
    CHECK(result.grad_norm(zc::ParamId(0)) == doctest::Approx(20));
    CHECK(result.grad_norm(zc::ParamId(1)) == 30);
    CHECK(result.grad_norm(zc::ParamId(2)) == 0);
    CHECK(result.zero_share(zc::ParamId(0)) == zeros / 800);
    CHECK(result.zero_share(zc::ParamId(1)) == 0);
    CHECK(result.zero_share() == zeros / 900);
    check_throws([&] { static_cast<void>(result.grad_norm(zc::ParamId(3))); }, {"unknown parameter"});
    check_throws([&] { static_cast<void>(rig.step().zero_share()); }, {"diagnostics = true"});
  });
}

TEST_CASE("on one rank's request, all learn each parameter's norm and its share of zeros") {
  for_each_stage({1, 3}, check_diagnostics);
  for (const Composition& composition : compositions()) {
    check_diagnostics(composition, busy_setup(4, {.stage = 1, .shards = 2}));
    check_diagnostics(composition, busy_setup(4, {.stage = 3, .shards = 2, .parameters_per_cut = 1}));
  }
}

}  // namespace
}  // namespace harness
