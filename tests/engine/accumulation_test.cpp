#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <thread>

#include "engine/fixtures.hpp"

namespace harness {
namespace {

// With one element to a parameter, the step's norm is its gradient.

TEST_CASE("any number of passes is summed, in the first step and in later ones") {
  for_each_stage({1, 2}, [](const Composition& composition, Setup& setup) {
    run(composition, sized_model({1}), setup, [](Rig& rig) {
      for (const By by : {By::add, By::view, By::overwrite}) {
        for (const float gradient : {1.0F, 2.0F, 3.0F, 4.0F}) rig.give(0, Values{gradient}, by);
        CHECK(rig.step().grad_norm() == 10);
      }
      rig.give(0, Values{7});
      CHECK(rig.step().grad_norm() == 7);
    });
  });
}

TEST_CASE("512 passes of 1 sum to 512, unless the sums are in bf16") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    if (composition.precision != Format::bf16) return;
    run(composition, sized_model({1}), setup, [&](Rig& rig) {
      for (int pass = 0; pass < 512; ++pass) rig.give(0, Values{1});
      CHECK(rig.step().grad_norm() == (composition.sums == Format::bf16 ? 256 : 512));
    });
  });
}

TEST_CASE("every pass is reduced, though one rank is slow to start each transfer") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    setup.on_event = [](const zc::Event& event, bool beginning) {
      if (beginning && event.rank == 1 && event.activity == zc::Activity::reduce) {
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
      }
    };
    run_twins(composition, sized_model({300, 300}, true), setup, [](Twin& twin) {
      for (int pass = 0; pass < 3; ++pass) twin.pass();
      CHECK(twin.step().applied());
    });
  });
}

TEST_CASE("a weight that is given 2 and then 3 in one pass has the gradient 5") {
  for_each_stage({1, 2}, [](const Composition& composition, Setup& setup) {
    run(composition, sized_model({1}), setup, [](Rig& rig) {
      enum class Second { same_opening, reopened, overlapping };
      for (const Second second : {Second::same_opening, Second::reopened, Second::overlapping}) {
        for (const By by : {By::add, By::view}) {
          const Rig::Pass pass = rig.begin_pass();
          const Rig::Gradients outer = pass.open(0);
          outer.give(0, Values{2});
          if (second == Second::reopened) outer.commit();
          const Rig::Gradients inner = second == Second::same_opening ? outer : pass.open(0);
          inner.give(0, Values{3}, by);
          inner.commit();
          if (second == Second::overlapping) outer.commit();
          pass.finish();
          CHECK(rig.step().grad_norm() == 5);
        }
      }
    });
  });
}

TEST_CASE("openings are summed in the order of their commits, whichever was opened first") {
  // In fp32, 2^15 + 2^-10 is 2^15. So the sum is 0 unless the small term comes last.
  const Values terms{0x1p-10F, 0x1p15F, -0x1p15F};
  for_each_stage({1}, [&](const Composition& composition, Setup& setup) {
    if (composition.sums != Format::f32 || composition.precision == Format::f32) return;
    Indices order{0, 1, 2};
    do {
      run(composition, sized_model({1}), setup, [&](Rig& rig) {
        for (int step = 0; step < 2; ++step) {  // only the first leaves its first gradient in 16 bits
          const Rig::Pass pass = rig.begin_pass();
          const std::array openings{pass.open(0), pass.open(0), pass.open(0)};
          for (std::size_t i = 0; i < 3; ++i) openings.at(i).give(0, Values{terms[i]});
          for (const std::size_t i : order) openings.at(i).commit();
          pass.finish();
          CHECK(rig.step().grad_norm() == (order.back() == 0 ? 0x1p-10 : 0));
        }
      });
    } while (std::ranges::next_permutation(order).found);
  });
}

TEST_CASE("a step's only gradient gives the same bits as it does with a second of zeros") {
  const Description model = sized_model({700});
  Values gradient(700);
  for (std::size_t i = 0; i < gradient.size(); ++i) gradient[i] = std::ldexp(model.initial(0, i), -int(i % 140));
  gradient[1] = -0.0F;
  for_each_stage({1}, [&](const Composition& composition, Setup& setup) {
    const auto train = [&](bool with_zeros) {
      std::pair<std::vector<std::uint32_t>, std::vector<double>> bits_and_norms;
      run(composition, model, setup, [&](Rig& rig) {
        for (const By by : {By::add, By::overwrite, By::add}) {
          rig.give(0, gradient, by);
          if (with_zeros) rig.give(0, Values(700, 0));
          bits_and_norms.second.push_back(rig.step().grad_norm());
        }
        bits_and_norms.first = bits_of(rig, 0);
      });
      return bits_and_norms;
    };
    CHECK(train(false) == train(true));
  });
}

TEST_CASE("an opening starts at zeros, whatever its memory held, and a view alone makes a gradient") {
  for_each_stage({1, 2}, [](const Composition& composition, Setup& setup) {
    run(composition, sized_model({300}), setup, [](Rig& rig) {
      rig.give(0, Values(300, not_a_number));
      rig.step();
      const Rig::Pass pass = rig.begin_pass();
      const Rig::Gradients gradients = pass.open(0);
      CHECK(gradients.values(0) == Values(300, 0));
      gradients.commit();
      pass.finish();
      CHECK(rig.step().without_gradient().empty());
    });
  });
}

TEST_CASE("mark_unused drops what this opening holds, and leaves earlier commits") {
  for_each_stage({1, 2}, [](const Composition& composition, Setup& setup) {
    run(composition, sized_model({1, 1, 1}), setup, [](Rig& rig) {
      rig.give(0, Values{3});
      const Rig::Pass pass = rig.begin_pass();
      const Rig::Gradients gradients = pass.open(0);
      for (std::size_t p = 0; p < 3; ++p) {
        gradients.give(p, Values{not_a_number}, static_cast<By>(p));
        gradients.mark_unused(p);
      }
      gradients.give(1, Values{4});
      gradients.commit();
      pass.finish();
      const zc::StepResult result = rig.step();
      CHECK(result.grad_norm() == 5);
      CHECK(indices(result.without_gradient()) == Indices{2});
    });
  });
}

TEST_CASE("the ranks' gradients are added in fp32, in rank order") {
  // In fp32, 2^15 + 2^-10 is 2^15, and 2^15 + 1 is exact. In either 16-bit type, 2^15 + 1 is 2^15.
  const auto mean_of = [](const Composition& composition, const Setup& setup, const Values& by_rank, double mean) {
    run(composition, sized_model({512}), setup, [&](Rig& rig) {
      Values gradient(512);
      for (std::size_t shard = 0; shard < 4; ++shard)
        gradient[128 * shard] = by_rank[static_cast<std::size_t>(rig.rank())];
      rig.give(0, gradient);
      CHECK(rig.step().grad_norm() == 2 * mean);
    });
  };
  for_each_stage({4}, [&](const Composition& composition, Setup& setup) {
    mean_of(composition, setup, {0x1p15F, 0x1p-10F, -0x1p15F, 0x1p-8F}, 0x1p-10);
    mean_of(composition, setup, {0x1p15F, 1, -0x1p15F, 0}, 0.25);
  });
}

}  // namespace
}  // namespace harness
