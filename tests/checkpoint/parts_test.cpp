// Checkpoints and exports of models with experts and tensor-parallel parameters.
#include <zerocore/checkpoint.hpp>

#include "checkpoint/files.hpp"
#include "engine/fixtures.hpp"
#include "support/doctest.hpp"
#include "support/runtime_rig.hpp"

namespace checkpoint_test {
namespace {

struct Spread {
  int ranks;
  zc::ShardPlan plan;
  std::vector<std::vector<int>> owners{};
  int parts = 1;
  int axis = 0;
  int segments = 1;
};

/// The first is longer than a window, and its rows than a read that is worth making alone.
harness::Description model_of(const Spread& spread, bool small = false) {
  harness::Description model{{{.name = "wide", .shape = {12, small ? 12 : 6000}},
                              {.name = "tall", .shape = {small ? 12 : 600, 12}, .unit = 1},
                              {.name = "table", .shape = {12, 12}, .unit = 1, .trainable = false},
                              {.name = "gain", .shape = {7}, .unit = 1},
                              {.name = "expert", .shape = {300}, .unit = 2}},
                             spread.owners};
  for (harness::Tensor& tensor : std::span(model.tensors).first(3)) {
    tensor.parts = spread.parts;
    tensor.axis = spread.axis;
    tensor.segments = spread.segments;
  }
  return model;
}

const std::vector<Spread> spreads{{1, {.stage = 2}},
                                  {4, {.stage = 3}, {{}, {}, {1, 3}}, 2, 0},
                                  {4, {.stage = 0}, {{}, {1, 2}, {3}}, 2, 1, 3},
                                  {3, {.stage = 2}, {{}, {}, {0, 2}}, 3, 1},
                                  {4, {.stage = 1}, {{2, 3}, {}, {0}}, 2, 0, 2}};

void on(const Spread& spread, const std::function<void(harness::Twin&)>& body, bool small = false) {
  const harness::Composition composition = harness::composition_of({});
  const harness::Setup setup = harness::busy_setup(spread.ranks, spread.plan);
  harness::run(composition, model_of(spread, small), setup, [&](harness::Rig& rig) {
    harness::Twin twin(rig, composition, setup);
    body(twin);
  });
}

/// Collective.
std::vector<harness::Values> state_of(harness::Rig& rig) {
  std::vector<harness::Values> all;
  for (std::size_t p = 0; p < rig.model().tensors.size(); ++p) {
    all.push_back(rig.read(p));
    if (rig.model().tensors[p].trainable) all.push_back(rig.optimizer().read_moment(zc::ParamId(p), "exp_avg_sq"));
  }
  return all;
}

TEST_CASE("one checkpoint and one export hold every expert and part, and load under other owners, cuts and ranks") {
  for (std::size_t from = 0; from < spreads.size(); ++from) {
    const Scratch folder;
    std::vector<harness::Values> saved;
    on(spreads[from], [&](harness::Twin& twin) {
      twin.pass();
      twin.step();
      twin.check_state();
      zc::save(twin.rig.optimizer(), folder / "checkpoint");
      zc::export_weights(twin.rig.optimizer(), folder / "model.safetensors");
      if (auto state = state_of(twin.rig); twin.rig.rank() == 0) saved = std::move(state);
    });
    CHECK(zc::list_weights(folder / "model.safetensors").back().shape == std::vector<std::int64_t>{12, 6000});
    for (const std::size_t to : {std::size_t{0}, from % 4 + 1}) {
      on(spreads[to], [&](harness::Twin& twin) {
        zc::import_weights(twin.rig.optimizer(), folder / "model.safetensors");
        CHECK((twin.rig.read(0) == saved[0]));
        CHECK((twin.rig.read(1) == saved[2]));
        zc::load(twin.rig.optimizer(), folder / "checkpoint");
        CHECK((state_of(twin.rig) == saved));
      });
    }
  }
}

/// The files in version_2 never change. They hold the first values of the small model, as the third spread saved them.
TEST_CASE("a checkpoint of version 2 loads") {
  const fs::path folder = fs::path(CHECKPOINT_TEST_FOLDER) / "version_2";
  on(
      spreads[0],
      [&](harness::Twin& twin) {
        for (std::size_t p = 0; p < twin.rig.model().tensors.size(); ++p)
          twin.rig.write(p, harness::Values(twin.rig.model().tensors[p].size()));
        zc::load(twin.rig.optimizer(), folder);
        twin.check_state();
      },
      true);
}

}  // namespace
}  // namespace checkpoint_test
