// Options::gradient_bits and weight_bits. The bounds follow from the format: a block of 64 values has a step of at most
// its largest magnitude over 127 or 7, raised by at most 1/128.
#include <algorithm>
#include <cmath>
#include <span>

#include <zerocore/optimizer_base.hpp>

#include "engine/fixtures.hpp"

namespace harness {
namespace {

enum : std::size_t { wide_matrix, bias_vector, fp32_matrix, spare_matrix };

Description matrices_model() {
  return {{{.name = "wide", .shape = {29, 53}},
           {.name = "bias", .shape = {200}},
           {.name = "exact", .shape = {3, 50}, .keep_fp32 = true},
           {.name = "spare", .shape = {5, 41}}}};
}

/// Every way in which gradients and weights can travel.
void for_each_route(const std::function<void(const Composition&, Setup&)>& body) {
  struct Route {
    int ranks;
    zc::ShardPlan plan;
    int ranks_per_node = 0;
  };
  const std::vector<Route> routes{{2, {.stage = 2}},    {3, {.stage = 0}},
                                  {3, {.stage = 1}},    {4, {.stage = 3, .parameters_per_cut = 1}, 2},
                                  {4, {.stage = 0}, 2}, {4, {.stage = 2, .shards = 2}},
                                  {3, {.stage = 3}, 2}};
  for (std::size_t c = 0; c < compositions().size(); ++c) {
    for (std::size_t r = 0; r < routes.size(); ++r) {
      if (c > 0 && (c + r) % 3 != 0) continue;
      Setup setup = busy_setup(routes[r].ranks, routes[r].plan);
      setup.options.ranks_per_node = routes[r].ranks_per_node;
      setup.options.gradient_bits = setup.options.weight_bits = (c + r) % 2 == 0 ? 4 : 8;
      setup.scaling = {.initial = 1, .max = 1};
      body(compositions()[c], setup);
    }
  }
}

float step_of(float peak, int bits) { return peak / (bits == 8 ? 127.0F : 7.0F) * (1 + 0x1p-7F); }

float peak_around(const Values& values, std::size_t at) {
  float peak = 0;
  for (std::size_t i = at / 64 * 64; i < std::min(values.size(), at / 64 * 64 + 64); ++i)
    peak = std::max(peak, std::abs(values[i]));
  return peak;
}

/// Multiples of 1/64 from -1 to 1, with a block of zeros, and a zero in every other block.
Values coarse_gradient(std::size_t size, int rank) {
  Values gradient(size);
  for (std::size_t i = 0; i < size; ++i) {
    const bool zero = i / 64 == 1 || i % 64 == 5;
    gradient[i] = zero ? 0 : static_cast<float>(scramble(static_cast<std::uint64_t>(rank), i) % 129) / 64 - 1;
  }
  return gradient;
}

/// Takes a step with these gradients, and returns the ranks' mean as the update saw it.
Values reduced(Rig& rig, std::size_t param, const Values& gradient) {
  rig.give(param, gradient);
  const Rig::PreparedStep step = rig.prepare_step();
  Values mean = rig.optimizer().read_gradient(zc::ParamId(param));
  double squares = 0;
  for (const float value : mean) squares += double{value} * double{value};
  CHECK(step.preview().grad_norm() == doctest::Approx(std::sqrt(squares)).epsilon(1e-5).scale(0));
  CHECK(step.apply().applied());
  return mean;
}

TEST_CASE("a quantised gradient is within a step of the mean, has no bias, and keeps its zeros") {
  for_each_route([](const Composition& composition, Setup& setup) {
    run(composition, matrices_model(), setup, [&](Rig& rig) {
      const std::size_t size = rig.model().tensors[wide_matrix].size();
      Values exact(size), mean(size);
      for (int rank = 0; rank < setup.ranks; ++rank) {
        const Values given = coarse_gradient(size, rank);
        for (std::size_t i = 0; i < size; ++i) exact[i] += given[i] / static_cast<float>(setup.ranks);
      }
      constexpr int steps = 16;
      const float bound = 3 * step_of(1.4F, setup.options.gradient_bits);  // shards, replicas, and their all-gather
      float worst = 0, squares = 0, mean_squares = 0;
      std::size_t lost_zeros = 0;
      for (int step = 0; step < steps; ++step) {
        const Values found = reduced(rig, wide_matrix, coarse_gradient(size, rig.rank()));
        for (std::size_t i = 0; i < size; ++i) {
          const float error = found[i] - exact[i];
          worst = std::max(worst, std::abs(error));
          squares += error * error / steps;
          mean[i] += error / steps;
          if ((i / 64 == 1 || i % 64 == 5) && found[i] != 0) ++lost_zeros;
        }
      }
      for (const float error : mean) mean_squares += error * error;
      CHECK(worst < bound);
      CHECK(worst > bound / 40);
      CHECK(lost_zeros == 0);
      // Independent errors leave a sixteenth. bf16 sums round to nearest, by about as much as 8 bits do.
      CHECK(mean_squares < squares / (setup.options.gradient_bits == 4 ? 11 : 2));
    });
  });
}

TEST_CASE("vectors and keep_fp32 parameters travel exact, and so does all that stays in one of several nodes") {
  for_each_route([](const Composition& composition, Setup& setup) {
    run_twins(composition, {{matrices_model().tensors[bias_vector], matrices_model().tensors[fp32_matrix]}}, setup,
              [](Twin& twin) {
                twin.pass();
                twin.step();
              });
  });
  Setup setup = busy_setup(4, {.stage = 3, .shards = 2});
  setup.options.ranks_per_node = 2;
  setup.options.weight_bits = 8;
  run_twins(compositions().front(), matrices_model(), setup, [](Twin& twin) {
    twin.pass();
    twin.step();
  });
}

TEST_CASE("a quantised infinity or NaN skips the step, and only its parameter is named") {
  for_each_route([](const Composition& composition, Setup& setup) {
    run(composition, matrices_model(), setup, [&](Rig& rig) {
      const auto before = bits_of(rig);
      std::size_t at = 0;
      for (const float poison : {infinity, -infinity, not_a_number}) {
        Values gradient(rig.model().tensors[wide_matrix].size(), 0.5F);
        if (rig.rank() == setup.ranks - 1) gradient[at] = poison;
        at += (gradient.size() - 1) / 2;
        rig.give(wide_matrix, gradient);
        rig.give(spare_matrix, Values(205, 0.25F));
        const zc::StepResult result = rig.step();
        CHECK(!result.applied());
        CHECK(indices(result.non_finite()) == Indices{wide_matrix});
      }
      CHECK(bits_of(rig) == before);
    });
  });
}

TEST_CASE("an outlier harms only its own block, and the smallest and largest gradients stay finite") {
  for (const int bits : {8, 4}) {
    Setup setup = busy_setup(2, {.stage = 2});
    setup.options.gradient_bits = bits;
    setup.options.max_grad_norm = 1;
    run(compositions().front(), {{{.name = "w", .shape = {2, 256}}}}, setup, [&](Rig& rig) {
      // Each rank's share has one of each: an outlier, a scale that would be denormal, bf16's largest, and ones.
      Values gradient(512, 1);
      for (std::size_t share = 0; share < 512; share += 256) {
        gradient[share + 7] = 0x1p60F;
        std::fill_n(gradient.begin() + static_cast<std::ptrdiff_t>(share) + 64, 64, 0x1p-124F);
        gradient[share + 130] = -0x1.fep127F;
      }
      const Values found = reduced(rig, 0, gradient);
      for (std::size_t i = 0; i < 512; ++i) {
        const float step = std::max(step_of(peak_around(gradient, i), bits), 0x1p-126F);
        CHECK_MESSAGE(std::abs(found[i] - gradient[i]) <= step, i);
      }
    });
  }
}

TEST_CASE("working weights are the same on all ranks and stay close to the masters, which are exact") {
  for_each_route([](const Composition& composition, Setup& setup) {
    setup.options.gradient_bits = 0;
    setup.options.average_decay = 0.5;
    const int bits = setup.plan.stage == 3 ? 8 : setup.options.weight_bits;
    std::vector<Values> masters, exact_weights, seen(static_cast<std::size_t>(setup.ranks));
    const auto train = [&](Rig& rig, const std::function<void(std::size_t)>& after_step) {
      for (std::size_t step = 0; step < 10; ++step) {
        rig.give(wide_matrix,
                 coarse_gradient(rig.model().tensors[wide_matrix].size(), rig.rank() + 10 * static_cast<int>(step)));
        if (step == 0) rig.give(spare_matrix, coarse_gradient(205, rig.rank()));
        rig.step();
        after_step(step);
      }
    };
    Setup plain = setup;
    plain.options.weight_bits = 0;
    setup.offload.page_memory = setup.ranks % 2;
    run(composition, matrices_model(), plain, [&](Rig& rig) {
      train(rig, [&](std::size_t) {
        const Values master = rig.read(wide_matrix), weights = rig.weights(wide_matrix);
        if (rig.rank() == 0) masters.push_back(master);
        if (rig.rank() == 0) exact_weights.push_back(weights);
      });
    });
    run(composition, matrices_model(), setup, [&](Rig& rig) {
      Values last = rig.weights(wide_matrix), unused;
      train(rig, [&](std::size_t step) {
        CHECK(rig.read(wide_matrix) == masters[step]);
        Values sent = exact_weights[step];
        for (std::size_t i = 0; i < sent.size() && setup.plan.stage < 3; ++i) sent[i] -= last[i];
        last = rig.weights(wide_matrix);
        std::size_t too_far = 0;
        for (std::size_t i = 0; i < sent.size(); ++i) {
          const float rounding = std::abs(last[i]) / 256 + 0x1p-24F;
          if (!(std::abs(last[i] - exact_weights[step][i]) <= step_of(peak_around(sent, i), bits) / 1.99F + rounding))
            ++too_far;
        }
        CHECK(too_far == 0);
        if (step == 0) unused = rig.weights(spare_matrix);
      });
      CHECK((last != exact_weights.back()) == (setup.plan.stage > 0));
      CHECK(rig.weights(spare_matrix) == unused);
      rig.optimizer().use_average(true);
      CHECK(rig.weights(wide_matrix) != last);
      rig.optimizer().use_average(false);
      CHECK(rig.weights(wide_matrix) == last);
      seen[static_cast<std::size_t>(rig.rank())] = last;
      rig.write(spare_matrix, Values(205, 0));
      CHECK(rig.weights(spare_matrix) == Values(205, 0));
    });
    CHECK(std::ranges::count(seen, seen.front()) == setup.ranks);
  });
}

TEST_CASE("a quantised run has the same bits under any placement, overlap and instruction set") {
  for_each_route([](const Composition& composition, Setup& setup) {
    const RoughRun expected = train_roughly(composition, matrices_model(), setup);
    setup.offload = {.page_memory = 1 << 20, .gpu_share = 0.5};
    setup.options.defer_update = true;
    setup.options.overlap = false;
    setup.options.instruction_set = zc::InstructionSet::portable;
    CHECK((train_roughly(composition, matrices_model(), setup) == expected));
  });
}

TEST_CASE("a number of bits that does not exist is refused") {
  Setup setup = busy_setup(1, {.stage = 2});
  setup.options.weight_bits = 16;
  check_throws([&] { run(compositions().front(), matrices_model(), setup, [](Rig&) {}); },
               {"weight_bits is 16", "8, 4"});
}

}  // namespace
}  // namespace harness
