// Units that live on some ranks only, and tensor-parallel parameters. The random programs cover much more of them.
#include <array>
#include <chrono>
#include <future>

#include <zerocore/optimizer_base.hpp>

#include "engine/fixtures.hpp"
#include "support/doctest.hpp"

namespace harness {
namespace {

/// A dense unit, and two experts with two owners each.
Description with_experts() {
  Description model = sized_model({300, 200, 200}, true);
  model.owners = {{}, {0, 2}, {1, 3}};
  return model;
}

TEST_CASE("an expert's gradient is its owners' sum over the number of all ranks, and one with no token is left alone") {
  for (int stage = 0; stage <= 3; ++stage) {
    run(compositions().front(), with_experts(), busy_setup(4, {.stage = stage}), [](Rig& rig) {
      const Values unused = rig.read(2);
      if (rig.rank() % 2 == 0) rig.give(1, Values(200, rig.rank() == 0 ? 1 : 5));
      const Rig::PreparedStep step = rig.prepare_step();
      CHECK(rig.optimizer().read_gradient(zc::ParamId(1)) == Values(200, 1.5));
      CHECK(step.preview().grad_norm() == doctest::Approx(1.5 * std::sqrt(200)));
      CHECK(indices(step.apply().without_gradient()) == Indices{0, 2});
      CHECK(rig.read(2) == unused);
    });
  }
}

TEST_CASE("a rank holds nothing of another's unit, and may not use it") {
  run(compositions().front(), with_experts(), {4, {.stage = 2}}, [](Rig& rig) {
    const std::size_t other = rig.rank() % 2 == 0 ? 2 : 1;
    CHECK_FALSE(rig.optimizer().holds(zc::UnitId(other)));
    check_throws([&] { static_cast<void>(rig.gather(other)); }, {"does not live on rank", "'unit"});
    const Rig::Pass pass = rig.begin_pass();
    check_throws([&] { static_cast<void>(pass.open(other)); }, {"does not live on rank"});
    pass.finish();
    CHECK(rig.memory().bytes(zc::MemoryKind::moments) == 8 * (128 + 128));
  });
}

TEST_CASE("a pipeline's stage works while the other is blocked outside the optimizer") {
  Description model = sized_model({300, 300}, true);
  model.owners = {{0, 1}, {2, 3}};
  for (int stage = 0; stage <= 3; ++stage) {
    Setup setup = busy_setup(4, {.stage = stage});
    setup.options.defer_update = stage == 1;
    std::array<std::array<std::promise<void>, 2>, 2> activations;  // by step and pipeline
    run_twins(compositions().front(), model, setup, [&](Twin& twin) {
      for (auto& sent : activations) {
        std::promise<void>& link = sent[static_cast<std::size_t>(twin.rig.rank() % 2)];
        if (twin.rig.rank() >= 2)
          REQUIRE(link.get_future().wait_for(std::chrono::seconds(30)) == std::future_status::ready);
        twin.pass();
        if (twin.rig.rank() < 2) link.set_value();
        twin.step();
      }
    });
  }
}

TEST_CASE("owners and parts that make no sense are refused on all ranks") {
  const auto refused = [](const Description& model, std::initializer_list<std::string_view> words) {
    compositions().front().launch(3, [&](zc::ThreadComm comm) {
      check_throws(
          [&] { compositions().front().make(compositions().front(), model.seen_from(comm.rank(), 3), {}, comm); },
          words);
    });
  };
  refused({{{"w", {4}}}, {{0, 3}}}, {"'unit0' lives on rank 3", "0 to 2"});
  refused({{{"w", {4}}}, {{1, 1}}}, {"names rank 1 twice"});
  refused({{{.name = "w", .shape = {4}, .parts = 2}}}, {"'w' has 2 parts", "3 ranks"});
  refused({{{.name = "w", .shape = {4}, .parts = 3}}}, {"'w'", "extent 4", "3 equal"});
  refused({{{.name = "w", .shape = {3}, .parts = 3, .axis = 1}}}, {"axis 1", "1 dimensions"});
  compositions().front().launch(2, [&](zc::ThreadComm comm) {
    const auto make = [&](const Description& model) {
      compositions().front().make(compositions().front(), model, {}, comm);
    };
    check_throws([&] { make({{{"w", {4}}}, {{comm.rank()}}}); }, {"disagree", "lives on rank 0", "lives on rank 1"});
    check_throws(
        [&] {
          make({{{.name = "w", .shape = {4}, .parts = 2}}, {}, 0, 2});
        },
        {"2 of the 2 ranks", "index as 0"});
  });
}

TEST_CASE("a pipeline's gradient is the mean over its replicas, and one that does not say so is refused") {
  Description model = sized_model({300, 300}, true);
  for (const int replicas : {1, 2}) {
    model.owners =
        replicas == 1 ? std::vector<std::vector<int>>{{0}, {1}} : std::vector<std::vector<int>>{{0, 1}, {2, 3}};
    model.pipeline_stages = 2;
    for (int stage = 0; stage <= 3; ++stage) {
      run(compositions().front(), model, {2 * replicas, {.stage = stage}}, [&](Rig& rig) {
        rig.give(rig.rank() < replicas ? 0 : 1, Values(300, 1));
        const Rig::PreparedStep step = rig.prepare_step();
        for (const std::size_t param : Indices{0, 1})
          CHECK(rig.optimizer().read_gradient(zc::ParamId(param)) == Values(300, 1));
        CHECK(step.apply().grad_norm() == doctest::Approx(std::sqrt(600)));
      });
    }
    model.pipeline_stages.reset();
    check_throws([&] { run(compositions().front(), model, {2 * replicas}, [](Rig&) {}); },
                 {"set_pipeline_stages", "gradient_factor"});
    model.pipeline_stages = 3;
    check_throws([&] { run(compositions().front(), model, {2 * replicas}, [](Rig&) {}); },
                 {"3 stages", "does not divide"});
  }
  Description experts = with_experts();
  experts.pipeline_stages.reset();
  run(compositions().front(), experts, {4}, [](Rig& rig) { CHECK(rig.ranks() == 4); });
}

TEST_CASE("a whole parameter with sum_over_parts gets the sum of its parts' gradients, which the norm counts once") {
  const Description model{
      {{.name = "qkv", .shape = {4, 2}, .parts = 2}, {.name = "qk_norm", .shape = {1}, .sum_over_parts = true}}};
  for (const int ranks : {2, 4}) {
    for (int stage = 0; stage <= 3; ++stage) {
      run(compositions().front(), model, {ranks, {.stage = stage}}, [](Rig& rig) {
        rig.give(1, Values(1, rig.rank() % 2 == 0 ? 1 : 3));
        const Rig::PreparedStep step = rig.prepare_step();
        CHECK(rig.optimizer().read_gradient(zc::ParamId(1)) == Values{4});
        CHECK(step.apply().grad_norm() == 4);
      });
    }
  }
}

}  // namespace
}  // namespace harness
