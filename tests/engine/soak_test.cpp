#include "engine/fixtures.hpp"
#include "support/heap.hpp"

namespace harness {
namespace {

TEST_CASE("a long run with random overflows keeps its memory flat, and ends where the reference does") {
  constexpr std::uint64_t steps = ZEROCORE_EVERY_COMPOSITION ? 50'000 : 1'000;
  Composition composition = compositions().front();
  composition.tolerance *= 4;
  Setup setup = busy_setup(2, {.stage = 3});
  // Decay makes old rounding errors fade. A fault cannot hide in that, since every step's weights are checked.
  setup.options.groups = {{.lr = 0.02, .weight_decay = 1, .eps = 1e-3}};
  setup.options.max_grad_norm = 0.55;
  setup.scaling = {.initial = 16, .interval = 6, .hysteresis = 2, .max = 1024};

  run_twins(composition, sized_model({140, 9}, true), setup, [&](Twin& twin) {
    std::int64_t buffers = 0;
    std::int64_t heap = 0;
    std::int64_t overflows = 0;
    for (std::uint64_t step = 0; step < steps; ++step) {
      if (step == 100) {
        buffers = twin.rig.memory().total_bytes();
        heap = heap_bytes();
      }
      const std::uint64_t luck = scramble(7, step) % 32;
      twin.pass({}, luck < 4 ? poison(static_cast<int>(luck / 2), luck % 2, infinity) : nullptr);
      overflows += twin.step().applied() ? 0 : 1;
    }
    CHECK(static_cast<double>(overflows) / steps == doctest::Approx(1.0 / 8).epsilon(0.03));
    CHECK(twin.rig.memory().total_bytes() == buffers);
    CHECK(heap_bytes() < heap + 40'000);  // in 50,000 steps, less than a byte for each
  });
}

}  // namespace
}  // namespace harness
