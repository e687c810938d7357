#include <cmath>

#include "engine/fixtures.hpp"

namespace harness {
namespace {

/// Clips some steps and not others, and grows the scale on the way.
void train_mixed_model(const Composition& composition, Setup setup) {
  setup.options.max_grad_norm = 1.3 * std::sqrt(setup.ranks);
  setup.scaling = {.initial = 4, .interval = 2, .max = 64};
  run_twins(composition, mixed_model(), setup, [](Twin& twin) {
    for (int step = 0; step < 4; ++step) {
      for (int pass = 0; pass <= step % 2; ++pass) twin.pass();
      CHECK(twin.step().applied());
    }
  });
}

TEST_CASE("every stage on 1 to 4 ranks trains as the reference does") {
  for_each_stage({1, 2, 3, 4}, train_mixed_model);
}

TEST_CASE("shards with replicas train as the reference does") {
  for (const Composition& composition : compositions()) {
    for (int stage = 1; stage <= 3; ++stage) {
      for (const auto& [ranks, shards] : {std::pair(4, 2), std::pair(3, 1)}) {
        train_mixed_model(composition, busy_setup(ranks, {.stage = stage, .shards = shards}));
      }
    }
  }
}

TEST_CASE("tensors that are cut one by one train as the reference does") {
  for (const Composition& composition : compositions()) {
    train_mixed_model(composition, busy_setup(1, {.stage = 3, .parameters_per_cut = 1}));
    train_mixed_model(composition, busy_setup(3, {.stage = 3, .parameters_per_cut = 1}));
    train_mixed_model(composition, busy_setup(4, {.stage = 3, .shards = 2, .parameters_per_cut = 2}));
  }
}

}  // namespace
}  // namespace harness
