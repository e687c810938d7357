// What is particular to a GPU's kernels and memories. It runs on the stand-in and on real GPUs.
#include <doctest/doctest.h>

#include <cmath>
#include <cstring>

#include "cuda/gpus.hpp"
#include "support/checks.hpp"

namespace {

using harness::Description;
using harness::Setup;
using harness::Twin;

Description assorted_model() {
  return {{{.name = "a", .shape = {3}},
           {.name = "b", .shape = {2049}},
           {.name = "c", .shape = {257}, .keep_fp32 = true},
           {.name = "d", .shape = {700}, .unit = 1},
           {.name = "e", .shape = {130}, .unit = 1, .trainable = false},
           {.name = "f", .shape = {0}, .unit = 1},
           {.name = "g", .shape = {515}, .unit = 2}}};
}

TEST_CASE("every stage trains as the reference does, with ranks that use different units") {
  for (const harness::Composition& composition : harness::compositions()) {
    for (int stage = 0; stage <= 3; ++stage) {
      for (const int ranks : {1, 2 + stage % 3}) {
        Setup setup{.ranks = ranks, .plan = {.stage = stage}};
        setup.options.max_grad_norm = 0.5;
        harness::run_twins(composition, assorted_model(), setup, [](Twin& twin) {
          for (int step = 0; step < 3; ++step) {
            twin.pass();
            twin.pass([&](int rank, std::size_t param) { return (rank + step) % 2 == (param < 3 ? 0 : 1); });
            twin.step();
          }
        });
      }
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

TEST_CASE("an update gives the same bits on the GPU and on the host, denormals included") {
  const Description model{{{.name = "w", .shape = {4096}}}};
  for (const auto arithmetic : {gpus::Arithmetic::bf16_adamw, gpus::Arithmetic::f16_sgd}) {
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
