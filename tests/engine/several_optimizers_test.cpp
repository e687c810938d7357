// Optimizers that share their ranks, as a student and its teacher do.
#include <atomic>
#include <chrono>
#include <memory>
#include <thread>

#include <zerocore/step_together.hpp>

#include "engine/fixtures.hpp"

namespace harness {
namespace {

using Rigs = std::vector<std::unique_ptr<Rig>>;

void run_several(const Composition& composition, const Description& model, const Setup& setup, int count,
                 const std::function<void(Rigs&)>& body) {
  composition.launch(setup.ranks, [&](const zc::ThreadComm& comm) {
    INFO("rank ", comm.rank(), " of ", composition.name, " on ", setup);
    Rigs rigs;
    for (int i = 0; i < count; ++i) rigs.push_back(composition.make(composition, model, setup, comm));
    body(rigs);
  });
}

TEST_CASE("a rank that waits in one optimizer serves the others") {
  for (const int ranks : {2, 3, 18}) {  // Beyond 16, ranks hear of each other through others.
    const Composition& composition = compositions().front();
    if (ranks > 3 && !composition.on_host) continue;
    Description model = sized_model({4000});
    model.tensors[0].initial = 3;
    run_several(composition, model, busy_setup(ranks, {.stage = 3}), 2, [](Rigs& rigs) {
      for (const auto& [student, teacher] : {std::pair(&*rigs[0], &*rigs[1]), std::pair(&*rigs[1], &*rigs[0])}) {
        for (int i = 0; i <= student->rank() % 4; ++i) CHECK(student->weights(0) == Values(4000, 3));
        CHECK(teacher->weights(0) == Values(4000, 3));
        student->barrier();
      }
    });
  }
}

TEST_CASE("ranks may train three optimizers in different orders, with and without overlap") {
  for_each_stage({3}, [](const Composition& composition, Setup& setup) {
    if (&composition != &compositions().front() && setup.plan.stage != 3) return;
    setup.options.overlap = &composition != &compositions().back() && setup.plan.stage != 2;
    run_several(composition, sized_model({300, 700}, true), setup, 3, [&](Rigs& rigs) {
      std::vector<Twin> twins;
      for (const auto& rig : rigs) twins.emplace_back(*rig, composition, setup);
      const auto own = static_cast<std::uint64_t>(rigs[0]->rank());
      for (std::uint64_t step = 0; step < 2; ++step) {
        for (std::uint64_t i = 0; i < 3; ++i) {
          twins[(scramble(step, own) + i) % 3].pass([&](int rank, std::size_t param) {
            return scramble(step + param, static_cast<std::uint64_t>(rank)) % 3 > 0;
          });
        }
        for (Twin& twin : twins) twin.step();
      }
      for (Twin& twin : twins) twin.check_state();
    });
  });
}

TEST_CASE("ranks that make the same calls to two optimizers may wait for each other between calls") {
  std::atomic<int> arrivals = 0;
  run_several(compositions().front(), sized_model({300}), busy_setup(3, {.stage = 3}), 2, [&](Rigs& rigs) {
    for (int call = 0; call < 60; ++call) {
      if (call % 3 == rigs[0]->rank()) std::this_thread::sleep_for(std::chrono::milliseconds(2));
      const Rig::Weights weights = rigs[call % 2 == 0 ? 0 : 1]->gather(0);
      if (call % 4 < 2) continue;
      ++arrivals;
      const int all = 3 * (call / 4 * 2 + call % 4 - 1);
      REQUIRE(zc::detail::poll_until(zc::Seconds(30), [&] { return arrivals >= all; }));
    }
  });
}

TEST_CASE("ranks that meet in two optimizers in opposite orders are told so") {
  run_several(compositions().front(), sized_model({300}), busy_setup(2, {.stage = 3}), 2, [&](Rigs& rigs) {
    check_throws<zc::CommError>([&] { rigs[rigs[0]->rank() == 0 ? 0 : 1]->barrier(zc::Seconds(1)); },
                                {"collective calls of different optimizers"});
  });
}

TEST_CASE("optimizers that step together clip by one norm, and skip together") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    if (composition.rule != Rule::sgd) return;
    Description model = sized_model({1});
    model.tensors[0].initial = 1;
    setup.options.groups = {{.lr = 1}};
    setup.options.max_grad_norm = 2.5;
    run_several(composition, model, setup, 2, [](Rigs& rigs) {
      const auto step = [&](float first, float second) {
        rigs[0]->give(0, Values{first});
        rigs[1]->give(0, Values{second});
        return zc::step_together({rigs[0]->optimizer(), rigs[1]->optimizer()});
      };
      std::vector<zc::StepResult> results = step(3, infinity);
      CHECK(results[0].outcome() == zc::StepOutcome::vetoed);
      CHECK(results[1].outcome() == zc::StepOutcome::overflowed);
      results = step(3, 4);
      CHECK(results[0].grad_norm() == 5);
      CHECK(results[1].grad_norm() == 5);
      CHECK(rigs[0]->read(0)[0] == doctest::Approx(1 - 1.5));
      CHECK(rigs[1]->read(0)[0] == doctest::Approx(1 - 2.0));
    });
  });
}

}  // namespace
}  // namespace harness
