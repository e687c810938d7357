// The launches and the memory traffic of a step, as the stand-in counts them.
#include <string>
#include <vector>

#include <zerocore/optimizer_base.hpp>

#include "cuda/workloads.hpp"

namespace gpus {
namespace {

using harness::Rig;

/// GPT-2 124M, with a unit for the embeddings, one for each block and one for the last layer norm.
harness::Description gpt2() {
  constexpr std::int64_t width = 768;
  harness::Description model;
  const auto add = [&](std::size_t unit, std::initializer_list<std::int64_t> sizes) {
    for (const std::int64_t size : sizes) {
      model.tensors.push_back(
          {.name = std::to_string(model.tensors.size()), .shape = {size}, .unit = unit, .initial = 0});
    }
  };
  add(0, {50257 * width, 1024 * width});
  for (std::size_t block = 1; block <= 12; ++block) {
    add(block, {width, width, 3 * width * width, 3 * width, width * width, width});
    add(block, {width, width, 4 * width * width, 4 * width, 4 * width * width, width});
  }
  add(13, {width, width});
  return model;
}

enum class Calls { for_each_tensor, for_each_unit };

/// Each gradient is its own weight, so that the model has nothing to copy.
void step_with_add(Rig& rig, Calls calls) {
  const auto pass = rig.begin_pass();
  for (std::size_t unit = rig.model().units(); unit-- > 0;) {
    const auto weights = rig.gather(unit);
    const auto gradients = pass.open(unit);
    std::vector<zc::ParamGradient> all;
    for (const zc::ParamId param : rig.optimizer().manifest().parameters(zc::UnitId(unit))) {
      all.emplace_back(param, weights.handle->view<zc::bf16>(param));
      if (calls == Calls::for_each_tensor) gradients.handle->add({all.back()});
    }
    if (calls == Calls::for_each_unit) gradients.handle->add(all);
    gradients.commit();
  }
  pass.finish();
  CHECK(rig.step().applied());
}

TEST_CASE("a step of GPT-2 takes at most 170 launches with add, and 40 with one call for each unit") {
  REQUIRE(gpt2().tensors.size() == 148);
  for (const harness::Setup& setup : {harness::Setup{1}, harness::Setup{2}, harness::Setup{2, {.stage = 3}}}) {
    const stand_in::Machine machine({.devices = 2, .device_bytes = std::size_t{3} << 30, .hollow = true});
    harness::run(composition({}), gpt2(), setup, [&](Rig& rig) {
      const auto launches = [&](Calls calls) {
        const std::size_t before = machine.counters(rig.rank()).launches;
        step_with_add(rig, calls);
        return machine.counters(rig.rank()).launches - before;
      };
      CHECK(launches(Calls::for_each_tensor) <= 170);
      CHECK(launches(Calls::for_each_unit) <= 40);
    });
  }
}

TEST_CASE("gradients that stay in a node go through that node's own communicator") {
  constexpr std::size_t elements = 4096;
  for (const int shards : {4, 2}) {
    const stand_in::Machine machine({.devices = 4});
    harness::Setup setup{4, {.stage = 2, .shards = shards}};
    setup.options.ranks_per_node = 2;
    harness::run(composition({}), {{{.name = "a", .shape = {elements}}}}, setup, [&](Rig& rig) {
      auto before = machine.counters(rig.rank()).bytes_sent;
      rig.give(0, harness::Values(elements, 1));
      auto after = machine.counters(rig.rank()).bytes_sent;
      CHECK(after[2] - before[2] == elements / 2 * sizeof(zc::bf16));
      CHECK(after[4] - before[4] == (shards == 4 ? elements / 4 * sizeof(float) : 0));
      CHECK(rig.step().applied());
    });
  }
}

TEST_CASE("gradients in views take one launch to measure and one to apply, however many parameters there are") {
  for (const std::size_t params : harness::Indices{1, 200}) {
    const stand_in::Machine machine;
    harness::run(composition({}), harness::sized_model(std::vector<std::int64_t>(params, 10)), {},
                 [&](Rig& rig) { CHECK(quiet_step(machine, rig).launches == 2); });
  }
}

TEST_CASE("a step of one pass moves 30 bytes for each parameter") {
  constexpr std::size_t elements = 1 << 15;
  const stand_in::Machine machine;
  harness::run(composition({}), tower(1, elements), {}, [&](Rig& rig) {
    const auto moved = [&] {
      static_cast<void>(rig.weights(0));  // which waits for the update
      return machine.counters().kernel_bytes + machine.counters().local_bytes;
    };
    for (int step = 0; step < 2; ++step) {
      const std::size_t before = moved();
      step_with_add(rig, Calls::for_each_tensor);
      // The gradient is read, written and read again. The weight, the rest of its master and two moments are rewritten.
      CHECK((moved() - before) / elements == 3 * 2 + 2 * (2 + 2 + 4 + 4));
    }
  });
}

TEST_CASE("the average is swapped in, and non-finite weights are found, without downloading them") {
  const stand_in::Machine machine;
  harness::Setup setup{1, {.stage = 2}};
  setup.options.groups = {{.eps = 0}};
  setup.options.average_decay = 0.5;
  harness::run(composition({Placement::cuda}), tower(2, 1 << 14), setup, [&](harness::Rig& rig) {
    const std::size_t before = machine.counters(0).downloaded_bytes;
    rig.optimizer().use_average(true);
    rig.optimizer().use_average(false);
    quiet_pass(rig, {1});
    harness::check_throws<zc::TrainingStalled>([&] { rig.step(); }, {"NaN weights in 'p1'."});
    CHECK(machine.counters(0).downloaded_bytes - before < 1024);
  });
}

}  // namespace
}  // namespace gpus
