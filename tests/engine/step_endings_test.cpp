#include <stdexcept>

#include "engine/fixtures.hpp"

namespace harness {
namespace {

/// Under which one clean step, or one overflow, would change the scale.
void with_touchy_scale(const std::function<void(Twin&)>& body) {
  for_each_stage({3}, [&](const Composition& composition, Setup& setup) {
    setup.scaling = {.initial = 4, .interval = 1, .max = 64};
    run_twins(composition, mixed_model(), setup, [&](Twin& twin) {
      body(twin);
      twin.check_state();
      twin.pass();
      CHECK(twin.step().applied());
    });
  });
}

void check_ending(Twin& twin, const zc::StepResult& result, Reference::Ending ending) {
  CHECK(step_difference(result, twin.reference.step(ending)) == "");
}

void throw_halfway_through_backward(Rig& rig) {
  const Rig::Pass pass = rig.begin_pass();
  const Rig::Gradients done = pass.open(1);
  done.give(1, Values(300, infinity));
  done.commit();
  const Rig::Weights weights = rig.gather(0);
  const Rig::Gradients half_done = pass.open(0);
  half_done.give(0, Values(703, 1), By::view);
  throw std::domain_error("a bad batch");
}

TEST_CASE("when backward throws on one rank, all discard the step and training goes on") {
  with_touchy_scale([](Twin& twin) {
    Rig& rig = twin.rig;
    if (rig.rank() == 1) {
      CHECK_THROWS_AS(throw_halfway_through_backward(rig), std::domain_error);
      check_ending(twin, rig.discard_gradients(), Reference::Ending::discard);
    } else {
      for (const std::size_t param : {1U, 0U}) rig.give(param, Values(rig.model().tensors[param].size(), 1));
      check_ending(twin, rig.step(), Reference::Ending::discard);
    }
  });
}

TEST_CASE("a pass or an opening that one rank drops spoils the step on all") {
  with_touchy_scale([](Twin& twin) {
    Rig& rig = twin.rig;
    twin.pass();
    if (rig.rank() == 2) static_cast<void>(rig.begin_pass());
    check_ending(twin, rig.step(), Reference::Ending::discard);

    const Rig::Pass pass = rig.begin_pass();
    if (rig.rank() == 0) pass.open(1).give(1, Values(300, 1));
    pass.finish();
    twin.pass();
    check_ending(twin, rig.step(), Reference::Ending::discard);
  });
}

TEST_CASE("a prepared step shows its norm, and changes nothing until it is applied") {
  with_touchy_scale([](Twin& twin) {
    const auto before = bits_of(twin.rig);
    twin.pass();
    const Reference::Step expected = twin.reference.step();
    const Rig::PreparedStep prepared = twin.rig.prepare_step();
    CHECK(step_difference(prepared.preview(), expected) == "");
    CHECK(bits_of(twin.rig) == before);
    CHECK(twin.rig.loss_scale() == 4);
    CHECK(step_difference(prepared.apply(), expected) == "");
    CHECK(twin.rig.loss_scale() == 8);
  });
}

TEST_CASE("one rank's skip is everyone's, also for a rank that called step") {
  with_touchy_scale([](Twin& twin) {
    Rig& rig = twin.rig;
    twin.pass();
    const int rank = rig.rank();
    check_ending(twin,
                 rank == 0   ? rig.step()
                 : rank == 1 ? rig.prepare_step().apply()
                             : rig.prepare_step().skip(),
                 Reference::Ending::veto);
  });
}

TEST_CASE("dropping a prepared step is a skip") {
  with_touchy_scale([](Twin& twin) {
    twin.pass();
    if (twin.rig.rank() != 1) return check_ending(twin, twin.rig.step(), Reference::Ending::veto);
    static_cast<void>(twin.rig.prepare_step());
    twin.reference.step(Reference::Ending::veto);
  });
}

TEST_CASE("discarding after an exception has dropped a prepared step ends that step, and not the next") {
  for (const float value : {0.0F, infinity}) {
    with_touchy_scale([&](Twin& twin) {
      twin.pass({}, poison(0, 0, value));
      if (twin.rig.rank() != 1) return check_ending(twin, twin.rig.step(), Reference::Ending::veto);
      try {
        const Rig::PreparedStep prepared = twin.rig.prepare_step();
        throw std::domain_error("the log is full");
      } catch (const std::domain_error&) {
        check_ending(twin, twin.rig.discard_gradients(), Reference::Ending::veto);
      }
    });
  }
}

TEST_CASE("a step that nobody asked to discard says why") {
  run(compositions().front(), sized_model({8}), busy_setup(2, {.stage = 2}), [](Rig& rig) {
    if (rig.rank() == 1) static_cast<void>(rig.begin_pass());
    CHECK(zc::detail::text(rig.step()).ends_with("without finish(), or Gradients without commit()"));
    CHECK(zc::detail::text(rig.discard_gradients()).find("finish()") == std::string::npos);
  });
}

TEST_CASE("skipping a step that overflowed still lowers the scale") {
  with_touchy_scale([](Twin& twin) {
    twin.pass({}, poison(0, 0, infinity));
    check_ending(twin, twin.rig.prepare_step().skip(), Reference::Ending::veto);
    CHECK(twin.rig.loss_scale() == 2);
  });
}

TEST_CASE("a rank that has yet to end an overflowed step keeps the next step's gradients that it is sent") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    run(composition, sized_model({256}), setup, [](Rig& rig) {
      rig.give(0, Values(256, infinity));
      const Rig::PreparedStep prepared = rig.prepare_step();
      if (rig.rank() == 0) rig.barrier();
      prepared.apply();
      if (rig.rank() == 1) {
        rig.give(0, Values(256, 2));
        rig.barrier();
      }
      CHECK(rig.step().grad_norm() == 16);
    });
  });
}

}  // namespace
}  // namespace harness
