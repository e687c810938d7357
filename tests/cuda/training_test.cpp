// What is particular to a GPU's kernels and memories. It runs on the stand-in and on real GPUs.
#include <cmath>
#include <cstring>

#include "cuda/gpus.hpp"
#include "engine/fixtures.hpp"
#include "support/doctest.hpp"

namespace {

using harness::Description;
using harness::Setup;
using harness::Twin;

// The engine's suites ask for sums in rank order, so they cannot run with this option.
TEST_CASE("with reduce-scatter, ranks that use different units train as the reference does") {
  const auto composition = gpus::composition({.placement = gpus::Placement::restless, .reduce_scatter = true});
  for (int stage = 0; stage <= 3; ++stage) {
    for (const int ranks : {2, 3, 4}) {
      harness::run_twins(
          composition, harness::mixed_model(), harness::busy_setup(ranks, {.stage = stage}), [](Twin& twin) {
            for (int step = 0; step < 3; ++step) {
              twin.pass();
              twin.pass([&](int rank, std::size_t param) { return (rank + step) % 2 == (param < 3 ? 0 : 1); });
              twin.step();
            }
          });
    }
  }
}

TEST_CASE("a chunk may have more rows than one table holds, and a row more than one tile") {
  Description model{{{.name = "long", .shape = {70'001}}}};
  for (int i = 0; i < 2100; ++i) model.tensors.push_back({.name = "p" + std::to_string(i), .shape = {1 + i % 9}});
  harness::run_twins(gpus::composition({}), model, {}, [](Twin& twin) {
    twin.pass();
    twin.step();
  });
}

TEST_CASE("the host adds and measures its sums to the GPU's bits") {
  const Description model = harness::sized_model({70'001, 5, 8192}, true);
  for (const auto arithmetic : {gpus::Arithmetic::bf16_adamw, gpus::Arithmetic::f16_sgd}) {
    for (const Setup& setup : {harness::busy_setup(1, {.stage = 2}), harness::busy_setup(2, {.stage = 2})}) {
      const auto under = [&](gpus::Placement placement) {
        return harness::train_roughly(gpus::composition({placement, arithmetic}), model, setup);
      };
      CHECK((under(gpus::Placement::cpu) == under(gpus::Placement::cuda)));
    }
  }
}

TEST_CASE("an update gives the same bits on the GPU and on the host, denormals included") {
  const Description model{{{.name = "w", .shape = {4096}}}};
  std::vector arithmetics{gpus::Arithmetic::bf16_adamw, gpus::Arithmetic::f16_sgd};
  if constexpr (ZEROCORE_EVERY_COMPOSITION != 0) arithmetics.push_back(gpus::Arithmetic::compact_adamw);
  for (const auto arithmetic : arithmetics) {
    const auto train = [&](gpus::Placement placement) {
      harness::Values masters;
      Setup setup;
      setup.options.groups = {{.weight_decay = 0.1, .momentum = 0.9}};
      harness::run(gpus::composition({placement, arithmetic}), model, setup, [&](harness::Rig& rig) {
        harness::Values values(4096);
        const auto draw = [&](std::uint64_t seed) {
          for (std::size_t i = 0; i < values.size(); ++i) {
            values[i] = std::ldexp(model.initial(0, i + seed * values.size()),
                                   4 - static_cast<int>(harness::scramble(seed, i) % 150));
          }
          return std::span(values);
        };
        rig.write(0, draw(9));
        for (std::uint64_t step = 0; step < 4; ++step) {
          rig.give(0, draw(step));
          CHECK(rig.step().applied());
        }
        masters = rig.read(0);
      });
      return masters;
    };
    const harness::Values on_gpu = train(gpus::Placement::cuda), on_host = train(gpus::Placement::cpu);
    REQUIRE(on_gpu.size() == on_host.size());
    CHECK(std::memcmp(on_gpu.data(), on_host.data(), on_gpu.size() * sizeof(float)) == 0);
  }
}

}  // namespace
