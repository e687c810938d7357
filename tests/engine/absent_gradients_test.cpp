#include <zerocore/optimizer_base.hpp>

#include "engine/fixtures.hpp"

namespace harness {
namespace {

TEST_CASE("a tower that gets no gradient is untouched under clipping, and trains once it gets one") {
  const Description model{{{.name = "vision.patch", .shape = {400}},
                           {.name = "vision.gain", .shape = {7}, .keep_fp32 = true},
                           {.name = "text", .shape = {500}, .unit = 1}}};
  for_each_stage({1, 3}, [&](const Composition& composition, Setup& setup) {
    setup.options.max_grad_norm = 0.1;
    run_twins(composition, model, setup, [](Twin& twin) {
      for (int round = 0; round < 2; ++round) {  // the second time, the tower has moments to lose
        const auto before = bits_of(twin.rig);
        twin.pass([](int, std::size_t param) { return param == 2; });
        const zc::StepResult text_only = twin.step();
        CHECK(text_only.applied());
        CHECK(indices(text_only.without_gradient()) == Indices{0, 1});
        const auto after = bits_of(twin.rig);
        CHECK((after[0] == before[0] && after[1] == before[1] && after[2] != before[2]));

        twin.pass();
        CHECK(twin.step().without_gradient().empty());
      }
    });
  });
}

Description adapted_model() {
  return {{{.name = "layer.adapter_a", .shape = {8, 32}},
           {.name = "layer.adapter_b", .shape = {32, 8}},
           {.name = "head.adapter", .shape = {8, 32}, .unit = 1},
           {.name = "layer.base", .shape = {32, 32}, .trainable = false}}};
}

bool only_the_head(int, std::size_t param) { return param == 2; }

TEST_CASE("when only one adapter gets a gradient, the step applies to it and lists the others") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    run_twins(composition, adapted_model(), setup, [](Twin& twin) {
      twin.pass(only_the_head);
      const zc::StepResult result = twin.step();
      CHECK(result.applied());
      CHECK(indices(result.without_gradient()) == Indices{0, 1});
    });
  });
}

TEST_CASE("in strict mode a missing gradient is named on every rank, and training can go on") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    setup.options.missing_gradient = zc::MissingGradient::error;
    run_twins(composition, adapted_model(), setup, [](Twin& twin) {
      twin.pass(only_the_head);
      check_throws([&] { twin.rig.step(); }, {"'layer.adapter_a', 'layer.adapter_b'"});
      twin.reference.step(Reference::Ending::discard);

      twin.pass([](int rank, std::size_t param) { return rank == static_cast<int>(param % 2); });
      CHECK(twin.step().applied());
    });
  });
}

TEST_CASE("an untrainable base costs only its weights, which are sharded at stage 3") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    Description adapters = adapted_model();
    adapters.tensors.pop_back();
    std::int64_t without_base = 0;
    run(composition, adapters, setup, [&](Rig& rig) {
      if (rig.rank() == 0) without_base = rig.memory().state_bytes();
    });
    const int bytes = 32 * 32 * (composition.precision == Format::f32 ? 4 : 2) / (setup.plan.stage == 3 ? 2 : 1);
    run(composition, adapted_model(), setup,
        [&](Rig& rig) { CHECK(rig.memory().state_bytes() - without_base == bytes); });
  });
}

TEST_CASE("each parameter counts its own steps, whether or not it shares a chunk") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    for (const std::int64_t chunk_bytes : {1, 1 << 20}) {
      setup.options.chunk_bytes = chunk_bytes;
      run_twins(composition, sized_model({200, 200}), setup, [](Twin& twin) {
        for (int step = 1; step <= 6; ++step) {
          twin.pass([&](int, std::size_t param) { return param == 0 || step % 2 == 0; });
          twin.step();
        }
        CHECK(twin.rig.step_count(0) == 6);
        CHECK(twin.rig.step_count(1) == 3);
      });
    }
  });
}

TEST_CASE("a gradient of zeros is a gradient: its weights decay") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    run_twins(composition, sized_model({200}), setup, [](Twin& twin) {
      const auto before = bits_of(twin.rig);
      twin.pass({}, [](int, std::size_t, Values& gradient) { gradient.assign(200, 0); });
      CHECK(twin.step().grad_norm() == 0);
      CHECK(bits_of(twin.rig) != before);
    });
  });
}

TEST_CASE("a frozen parameter ignores even NaN, and takes up its moments again when it is unfrozen") {
  for_each_stage({1, 2}, [](const Composition& composition, Setup& setup) {
    setup.options.missing_gradient = zc::MissingGradient::error;
    run_twins(composition, sized_model({200, 200}), setup, [](Twin& twin) {
      for (const bool frozen : {false, true, false}) {
        twin.rig.set_frozen(0, frozen);
        twin.reference.set_frozen(0, frozen);
        if (frozen) twin.rig.give(0, Values(200, not_a_number), By::view);
        if (frozen) twin.rig.give(0, Values(200, not_a_number), By::add);
        twin.pass();
        CHECK(twin.step().applied());
      }
      CHECK(twin.rig.step_count(0) == 2);
    });
  });
}

TEST_CASE("the average of a parameter keeps moving in steps that give it no gradient") {
  for_each_stage({2}, [](const Composition& composition, Setup& setup) {
    setup.options.groups = {{.lr = 1}};  // From 1, every rule's first step with a gradient of 1 leads to 0.
    setup.options.average_decay = 0.5;
    setup.options.defer_update = setup.plan.stage == 1;
    Description model = sized_model({300, 300, 5}, true);
    model.tensors[2].unit = 0;
    for (Tensor& tensor : model.tensors) tensor.initial = 1;
    run(composition, model, setup, [](Rig& rig) {
      for (const std::size_t param : Indices{0, 1}) rig.give(param, Values(300, 1));
      rig.step();
      for (int step = 0; step < 3; ++step) {
        rig.give(2, Values(5, 1));
        rig.step();
      }
      rig.optimizer().use_average(true);
      for (const std::size_t param : Indices{0, 1})
        CHECK(master_difference(rig.read(param), Values(300, 0.0625), 1e-5) == "");
    });
  });
}

}  // namespace
}  // namespace harness
