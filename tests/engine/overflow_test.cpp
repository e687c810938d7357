#include "engine/fixtures.hpp"

namespace harness {
namespace {

TEST_CASE("an overflow in the middle pass of one rank changes only the scale, on all ranks") {
  for_each_stage({1, 3}, [](const Composition& composition, Setup& setup) {
    setup.options.max_grad_norm = 1;
    setup.scaling.initial = setup.scaling.max = 16;
    run_twins(composition, mixed_model(), setup, [&](Twin& twin) {
      twin.pass();
      twin.step();
      const auto before = bits_of(twin.rig);

      twin.pass();
      twin.pass({}, poison(setup.ranks - 1, 1, infinity));
      twin.pass();
      CHECK(twin.step().outcome() == zc::StepOutcome::overflowed);
      CHECK(twin.rig.loss_scale() == 8);
      CHECK(bits_of(twin.rig) == before);

      twin.pass();
      CHECK(twin.step().applied());
    });
  });
}

TEST_CASE("NaN or infinity skips the step and names the parameters, with or without clipping") {
  for_each_stage({1, 2}, [](const Composition& composition, Setup& setup) {
    for (const std::optional<double> limit : {std::optional<double>(), std::optional(1.0)}) {
      setup.options.max_grad_norm = limit;
      run_twins(composition, mixed_model(), setup, [&](Twin& twin) {
        for (const float bad : {not_a_number, infinity, -infinity}) {
          twin.pass({}, poison(0, 0, bad));
          twin.pass({}, poison(setup.ranks - 1, 2, bad));
          const zc::StepResult result = twin.step();
          CHECK(indices(result.non_finite()) == Indices{0, 2});
          CHECK(zc::detail::text(result) == "overflowed: grad norm inf, loss scale 1; non-finite: 'embed', 'gain'");
        }
      });
    }
  });
}

TEST_CASE("infinity in any one shard of four makes all ranks skip and halve the scale") {
  for_each_stage({4}, [](const Composition& composition, Setup& setup) {
    setup.scaling.initial = setup.scaling.max = 16;
    run_twins(composition, sized_model({512}), setup, [](Twin& twin) {
      for (std::size_t shard = 0; shard < 4; ++shard) {
        twin.pass({}, [&](int rank, std::size_t, Values& gradient) {
          if (rank == 1) gradient[128 * shard + 5] = infinity;
        });
        CHECK_FALSE(twin.step().applied());
        CHECK(twin.rig.loss_scale() == static_cast<float>(8 >> shard));
      }
    });
  });
}

zc::StepResult overflow(Rig& rig, float bad = infinity) {
  if (rig.rank() == 0) rig.give(1, Values(rig.model().tensors[1].size(), bad));
  return rig.step();
}

TEST_CASE("endless overflows take the scale to its floor, and ten more end in an error that leaves the state intact") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    setup.scaling = {.initial = 8, .hysteresis = 2};
    run_twins(composition, mixed_model(), setup, [](Twin& twin) {
      Rig& rig = twin.rig;
      const auto before = bits_of(rig);
      for (const int scale : {8, 4, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1}) {
        CHECK_FALSE(overflow(rig).applied());
        CHECK(rig.loss_scale() == static_cast<float>(scale));
      }
      check_throws<zc::TrainingStalled>([&] { overflow(rig); },
                                        {"10 steps in a row", "'weight'", "Every weight is within"});
      CHECK(bits_of(rig) == before);

      for (int step = 0; step < 14; ++step) {
        twin.reference.give(1, Values(300, infinity));
        twin.reference.step();
      }
      twin.pass();
      CHECK(twin.step().applied());
    });
  });
}

TEST_CASE("a clean step restarts the count towards a stall, and vetoes and discards leave it alone") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    setup.options.skip_limit = 2;
    run(composition, mixed_model(), setup, [](Rig& rig) {
      overflow(rig);
      rig.step();
      overflow(rig);
      CHECK(rig.prepare_step().skip().outcome() == zc::StepOutcome::vetoed);
      rig.give(1, Values(300, infinity));
      CHECK(rig.discard_gradients().outcome() == zc::StepOutcome::discarded);
      CHECK_THROWS_AS(overflow(rig), zc::TrainingStalled);
    });
  });
}

TEST_CASE("a stall is reported even to a loop that drops each prepared step that overflowed") {
  Setup setup = busy_setup(2, {.stage = 2});
  setup.options.skip_limit = 1;
  run(compositions().front(), mixed_model(), setup, [](Rig& rig) {
    rig.give(1, Values(300, infinity));
    CHECK_FALSE(rig.prepare_step().preview().applied());
    CHECK_THROWS_AS(static_cast<void>(rig.gather(0)), zc::TrainingStalled);
    CHECK(rig.step().applied());
  });
}

void check_stall(Rig& rig, float bad, zc::StallCause cause, const char* words) {
  try {
    overflow(rig, bad);
    FAIL_CHECK("nothing was thrown");
  } catch (const zc::TrainingStalled& stall) {
    CHECK(stall.cause() == cause);
    check_throws<zc::Error>([&] { throw stall; }, {"'weight'", words});
  }
}

TEST_CASE("a stall tells a bad pass, a scale at its floor and a weight out of range apart") {
  for_each_stage({3}, [](const Composition& composition, Setup& setup) {
    setup.options.skip_limit = 1;
    const bool narrow = composition.precision == Format::f16;
    run(composition, mixed_model(), setup, [&](Rig& rig) {
      check_stall(rig, not_a_number, zc::StallCause::bad_pass, "NaN");
      Values weights(703, 65504);  // f16's largest
      rig.write(0, weights);
      narrow ? check_stall(rig, infinity, zc::StallCause::scale_at_floor, "at its minimum")
             : check_stall(rig, infinity, zc::StallCause::bad_pass, "infinities");
      if (composition.precision == Format::f32) return;  // every finite master is within its range
      weights[700] = narrow ? 70000 : std::numeric_limits<float>::max();
      rig.write(0, weights);
      check_stall(rig, not_a_number, zc::StallCause::weight_out_of_range, "element 700 of 'embed'");
    });
  });
}

}  // namespace
}  // namespace harness
