// The waits between streams that no other test needs, and a proof that the stand-in notices a lost one.
#include <atomic>
#include <set>
#include <utility>

#include <zerocore/optimizer_base.hpp>

#include "cuda/workloads.hpp"

namespace gpus {
namespace {

/// A few steps in which no value is checked, so that only the stand-in can object. Each gradient is its weight, which
/// makes the model read weights without waiting for them.
void use_every_queue() {
  for (const harness::Setup& setup :
       {harness::Setup{.plan = {.stage = 3}, .offload = {.gpu_share = 0.5}}, harness::Setup{2, {.stage = 2}}}) {
    harness::run(composition({Placement::restless}), tower(4, 300), setup, [](harness::Rig& rig) {
      for (int step = 0; step < 4; ++step) {
        const auto pass = rig.begin_pass();
        for (std::size_t turn = 0; turn < 8; ++turn) {
          const zc::ParamId param(turn % 4);
          const auto gradients = pass.open(turn % 4);
          gradients.handle->add(param, rig.gather(turn % 4).handle->view<zc::bf16>(param));
          gradients.commit();
        }
        pass.finish();
        rig.step();
        rig.write(0, rig.read(1));
        static_cast<void>(rig.read(0));
      }
    });
  }
  // More open gradients than the budget has room for, so that sums are evicted which the model's stream is writing.
  const harness::Composition tight = composition({.placement = Placement::automatic, .automatic = {.budget = 400'000}});
  harness::run(tight, tower(4, 4096), {1, {.stage = 2}}, [](harness::Rig& rig) {
    for (const std::size_t held : harness::Indices{0, 0, 25}) {
      const auto pass = rig.begin_pass();
      std::vector<harness::Rig::Gradients> open;
      for (std::size_t turn = 0; turn < 4 + held; ++turn) {
        const zc::ParamId param(turn < 4 ? turn : 0);
        open.push_back(pass.open(param.index()));
        open.back().handle->add(param, rig.gather(param.index()).handle->view<zc::bf16>(param));
        if (turn < 4) open.back().commit();
      }
      open.clear();
      pass.finish();
      rig.step();
    }
  });
}

TEST_CASE("a gather does not overwrite released weights that the model has yet to read") {
  const stand_in::Machine machine({.schedule = stand_in::Schedule::stubborn});
  harness::Description model{{{.name = "first", .shape = {256}, .initial = 1}}};
  model.tensors.push_back({.name = "second", .shape = {256}, .unit = 1, .initial = 3});
  harness::run(composition({Placement::cpu}), model, {1, {.stage = 3}}, [](harness::Rig& rig) {
    const auto pass = rig.begin_pass();
    const auto gradients = pass.open(0);
    gradients.handle->add(zc::ParamId(0), rig.gather(0).handle->view<zc::bf16>(zc::ParamId(0)));
    static_cast<void>(rig.gather(1));
    gradients.commit();
    pass.finish();
    CHECK(rig.step().grad_norm() == 16);
  });
}

TEST_CASE("the host does not overwrite a kernel's table that has yet to be uploaded") {
  const stand_in::Machine machine({.schedule = stand_in::Schedule::stubborn});
  harness::Description model{{{.name = "a", .shape = {256}}, {.name = "b", .shape = {256}}}};
  for (int p = 0; p < 500; ++p) model.tensors.push_back({.name = std::to_string(p), .shape = {1}, .unit = 1});
  harness::run(composition({}), model, {}, [](harness::Rig& rig) {
    rig.give(1, harness::Values(256, 1));
    const auto pass = rig.begin_pass();
    for (int table = 0; table < 20; ++table) {  // each takes over half of one of the eight pages
      const auto gradients = pass.open(1);
      static_cast<void>(gradients.address(2));
      gradients.commit();
    }
    pass.finish();
    CHECK(rig.step().grad_norm() == 16);
  });
}

TEST_CASE("only without overlap does a commit make the model's stream wait") {
  for (const bool overlap : {true, false}) {
    stand_in::Machine machine({.schedule = stand_in::Schedule::stubborn});
    std::atomic<int> waits = 0;
    machine.lose_waits([&](stand_in::Wait wait) {
      waits += wait.waiting_stream == 1 ? 1 : 0;
      return false;
    });
    harness::Setup setup{2, {.stage = 2}};
    setup.options.overlap = overlap;
    harness::run(composition({}), tower(1, 300), setup, [&](harness::Rig& rig) {
      rig.barrier();
      const int before = waits;
      rig.barrier();
      rig.give(0, harness::Values(300, 1));
      CHECK((waits == before) == overlap);
      rig.barrier();
      rig.step();
    });
  }
}

TEST_CASE("the stand-in notices when any one stream stops waiting for any other") {
  std::set<std::pair<int, int>> pairs;
  {
    stand_in::Machine machine({.schedule = stand_in::Schedule::stubborn});
    machine.lose_waits([&](stand_in::Wait wait) {
      pairs.emplace(wait.waiting_stream, wait.awaited_stream);
      return false;
    });
    use_every_queue();
  }
  CHECK(pairs.size() >= 10);  // of the twelve that four streams make
  for (const auto& pair : pairs) {
    stand_in::Machine machine({.schedule = stand_in::Schedule::stubborn});
    machine.lose_waits(
        [&](stand_in::Wait wait) { return std::pair(wait.waiting_stream, wait.awaited_stream) == pair; });
    try {
      use_every_queue();
    } catch (const zc::TrainingStalled& error) {
      INFO(error.what());  // a race may leave NaN in the weights
    }
    CHECK_MESSAGE(!machine.take_violations().empty(), "stream ", pair.first, " need not wait for ", pair.second);
  }
}

}  // namespace
}  // namespace gpus
