#include <numeric>

#include "checkpoint/trainer.hpp"
#include "support/runtime_rig.hpp"

// What a checkpoint carries besides tensors, and which models and calls it accepts.

namespace checkpoint_test {
namespace {

TEST_CASE("the count towards a stall is resumed too") {
  const Scratch scratch;
  run({}, varied_model(), [&](const Trainer& t) {
    // Two overflows take the scale from 4 to its floor, and only the later ones count.
    for (int skips = 0; skips < 11; ++skips) t.train(3, 3);
    t.save(scratch.path());
  });
  run({}, varied_model(), [&](const Trainer& t) {
    zc::load(t.optimizer, scratch.path());
    CHECK_THROWS_AS(t.train(3, 3), zc::TrainingStalled);
    CHECK_NOTHROW(t.save(scratch.path()));
  });
}

TEST_CASE("each rank gets its own bytes back, and can ask for any other's") {
  const Scratch scratch;
  const auto bytes_of_rank = [](int rank) {
    return std::vector<std::byte>(70'000 * static_cast<std::size_t>(rank) + 1, static_cast<std::byte>(rank));
  };
  run({2}, varied_model(), [&](const Trainer& t) {
    const zc::SaveOptions options{.user_data = bytes_of_rank(t.rank())};  // outlives the vector
    t.save(scratch.path(), options);
  });
  run({3}, varied_model(), [&](const Trainer& t) {
    static_assert(!std::is_reference_v<decltype(zc::load(t.optimizer, scratch.path()).user_data())>);
    const zc::LoadResult result = zc::load(t.optimizer, scratch.path());
    CHECK(result.saved_ranks() == 2);
    CHECK(result.user_data() == (t.rank() < 2 ? bytes_of_rank(t.rank()) : std::vector<std::byte>()));
  });
  CHECK(zc::read_user_data(scratch.path(), 1) == bytes_of_rank(1));
  check_mentions(error_of([&] { return zc::read_user_data(scratch.path(), 2); }), {"ranks 0 to 1"});
}

/// Saves `varied_model` after two steps, and runs `program` on two ranks with the model as `change` leaves it.
void with_changed_model(const std::function<void(Description&)>& change,
                        const std::function<void(const Trainer&, const fs::path&, const Snapshot&)>& program) {
  const Scratch scratch;
  const Snapshot saved = saved_state({}, 2, scratch.path());
  Description model = blank();
  change(model);
  run({2}, model, [&](const Trainer& t) { program(t, scratch.path(), saved); });
}

TEST_CASE("a grown embedding and a new parameter load when asked, and the old rows train on as they would have") {
  const Scratch scratch;
  const Cluster old_cluster{2, {.stage = 3}};
  saved_state(old_cluster, 2, scratch.path());
  Values continued;
  run(old_cluster, blank(), [&](const Trainer& t) {
    zc::load(t.optimizer, scratch.path());
    t.step_with(0);
    if (const Values embed = t.read("embed"); t.rank() == 0) continued = embed;
  });

  Description model = blank();
  model.tensors[0].shape = {50, 21};
  model.tensors.push_back({.name = "adapter", .shape = {9}, .initial = 0.5F});
  for (const int ranks : {1, 3}) {
    run({ranks, {.stage = 3}}, model, [&](const Trainer& t) {
      t.step_with(1);  // so that the new rows have moments to lose
      const float before = t.read("embed").back();
      check_mentions(error_of([&] { zc::load(t.optimizer, scratch.path(), {.allow_missing = true}); }),
                     {"'embed' the shape [37,21]", "allow_grown"});
      const zc::LoadResult result = zc::load(t.optimizer, scratch.path(), {.allow_missing = true, .allow_grown = true});
      CHECK(result.grown() == Names{"embed"});
      CHECK(result.missing() == Names{"adapter"});
      t.step_with(0);  // Old rows move by their moments, and new ones only decay.
      Values embed = t.read("embed");
      const Values added(embed.begin() + std::ssize(continued), embed.end());
      CHECK(largest_gap(added, Values(std::size_t{13} * 21, before * (1 - 0.01F * 0.1F))) < 1e-7);
      embed.resize(continued.size());
      CHECK(embed == continued);
    });
  }
  for (const std::vector<std::int64_t>& shape : {std::vector<std::int64_t>{36, 21}, {38, 22}, {38, 21, 1}}) {
    model.tensors[0].shape = shape;
    run({}, model, [&](const Trainer& t) {
      check_mentions(
          error_of([&] { zc::load(t.optimizer, scratch.path(), {.allow_missing = true, .allow_grown = true}); }),
          {"'embed'"});
    });
  }
}

TEST_CASE("a different model is refused on every rank, by name, and nothing changes") {
  const std::pair<std::function<void(Description&)>, std::string> cases[] = {
      {[](Description& model) {
         model.tensors[0].shape = {21, 37};
       },
       "'embed' the shape [37,21], but it must be [21,37]"},
      {[](Description& model) { model.tensors[5].name = "new"; },
       "lacks 'new' (see allow_missing). The model lacks 'rare'"},
      {[](Description& model) { model.tensors[5].group = 1; }, "'rare' in group 0"},
      {[](Description& model) {
         model.tensors.erase(model.tensors.begin() + 5);
         model.tensors[0].aliases.emplace_back("rare");
       },
       "'embed' and 'rare' apart"}};
  for (const auto& each : cases) {
    with_changed_model(each.first, [&](const Trainer& t, const fs::path& folder, const Snapshot&) {
      const Snapshot before = t.snapshot();
      check_mentions(error_of([&] { zc::load(t.optimizer, folder); }), {each.second, "zerocore.index.json"});
      CHECK(differences(t.snapshot(), before) == "");
    });
  }
}

TEST_CASE("missing and extra parameters can be allowed, and are listed") {
  with_changed_model([](Description& model) { model.tensors[5].name = "new"; },
                     [](const Trainer& t, const fs::path& folder, const Snapshot& saved) {
                       const Snapshot before = t.snapshot();
                       CHECK_THROWS_AS(zc::load(t.optimizer, folder, {.allow_missing = true}), zc::CheckpointError);
                       CHECK_THROWS_AS(zc::load(t.optimizer, folder, {.allow_extra = true}), zc::CheckpointError);
                       const auto result = zc::load(t.optimizer, folder, {.allow_missing = true, .allow_extra = true});
                       CHECK(result.missing() == Names{"new"});
                       CHECK(result.extra() == Names{"rare"});
                       CHECK(t.snapshot().at("new") == before.at("new"));
                       CHECK(t.snapshot().at("norm") == saved.at("norm"));
                     });
}

TEST_CASE("a tied parameter is found under any of its names, and groups can keep their settings") {
  const auto change = [](Description& model) {
    model.tensors[0] = {.name = "head", .shape = {37, 21}, .group = 1, .aliases = {"embed"}};
  };
  with_changed_model(change, [](const Trainer& t, const fs::path& folder, const Snapshot& saved) {
    t.rate(0) = 0.5;
    zc::load(t.optimizer, folder, {.keep_group_settings = true});
    CHECK(t.rate(0) == 0.5);
    CHECK(t.snapshot().at("head") == saved.at("embed"));
  });
}

TEST_CASE("a parameter that has become trainable starts with no history") {
  with_changed_model([](Description& model) { model.tensors[3].trainable = true; },
                     [](const Trainer& t, const fs::path& folder, const Snapshot&) {
                       t.train(1, 2);
                       zc::load(t.optimizer, folder);
                       CHECK(t.rig.step_count(t.id("base")) == 0);
                       const double before = t.read("base")[7];
                       t.step_with(-0.5);
                       // From moments of zero, AdamW's first step is the decay and then exactly the rate.
                       CHECK(t.read("base")[7] == doctest::Approx(before * (1 - 0.01 * 0.1) + 0.01).epsilon(1e-6));
                     });
}

TEST_CASE("the state of another update rule is refused") {
  const Scratch scratch;
  run({}, varied_model(), [&](const Trainer& t) { t.save(scratch.path()); });
  run({.composition = &*std::ranges::find(compositions(), harness::Rule::sgd, &Composition::rule)}, varied_model(),
      [&](const Trainer& t) {
        check_mentions(error_of([&] { zc::load(t.optimizer, scratch.path()); }),
                       {"another update rule", "momentum_buffer"});
      });
}

TEST_CASE("calls at the wrong time, or on which the ranks differ, are usage errors that leave no trace") {
  const Scratch scratch;
  run({2}, varied_model(), [&](const Trainer& t) {
    const auto refused = [&](const std::function<void()>& call, const std::string& cause) {
      check_mentions(error_of<zc::UsageError>(call), {cause});
    };
    t.save(scratch / "good");
    refused([&] { t.save(""); }, "empty path");
    refused([&] { t.save(scratch / std::to_string(t.rank())); }, "same arguments");
    refused([&] { zc::load(t.optimizer, scratch / "good", {.allow_extra = t.rank() == 1}); }, "allow_extra");
    {
      const zc::Weights live = t.optimizer.gather(zc::UnitId(0));
      refused([&] { zc::load(t.optimizer, scratch / "good"); }, "release that handle");
    }
    t.rate(1) = t.rank();
    refused([&] { t.save(scratch / "bad"); }, "lr of group 1");
    t.rate(1) = 0;
    t.backward([](const std::string&, std::size_t, float) { return 1.0F; });
    refused([&] { t.save(scratch / "bad"); }, "gradients pending");
    refused([&] { zc::load(t.optimizer, scratch / "good"); }, "gradients pending");
    CHECK(t.optimizer.step().applied());
  });
  CHECK(names_in(scratch.path()) == std::set<std::string>{"good"});
}

TEST_CASE("a name that is not UTF-8 is refused before anything is replaced") {
  const Scratch scratch;
  run({2}, {{{"caf\xe9", {4}}}}, [&](const Trainer& t) {
    check_mentions(error_of([&] { t.save(scratch.path()); }), {"caf\xe9", "not UTF-8"});
  });
  CHECK(names_in(scratch.path()).empty());
}

/// Has a field of each type that Hyper and DynamicScale lack.
struct OwnScaler {
  int steps = 0;
  bool overflowed = false;

  [[nodiscard]] float scale() const { return static_cast<float>(1 + steps); }
  void update(const zc::ScaleFeedback& feedback) {
    ++steps;
    overflowed = overflowed || feedback.overflowed();
  }
  void fields(zc::Fields& fields) {
    fields.add("steps", steps);
    fields.add("overflowed", overflowed);
  }
};

struct OwnPlacement : zc::CpuPlacement {
  double seen = 0;
  void fields(zc::Fields& fields) { fields.add("seen", seen); }
};

TEST_CASE("a user's policies get their state back, each rank its own placement's, and another policy keeps its own") {
  using Optimizer = zc::ShardedOptimizer<
      harness::DescribedModel,
      zc::Policies<zc::Precision<float>, zc::Scaler<OwnScaler>, zc::Placement<OwnPlacement>, zc::Comm<zc::ThreadComm>>>;
  const Scratch scratch;
  const Description description{{{"w", {5}}}};
  zc::run_on_threads(2, [&](zc::ThreadComm comm) {
    harness::DescribedModel model{description};
    const int rank = comm.rank();
    Optimizer optimizer(model, {}, std::move(comm), OwnScaler{3, true}, OwnPlacement{{}, rank + 0.5});
    zc::save(optimizer, scratch / "now");
    zc::save_in_background(optimizer, scratch / "later").wait();
  });
  for (const char* name : {"now", "later"}) {
    zc::run_on_threads(3, [&](zc::ThreadComm comm) {
      harness::DescribedModel model{description};
      Optimizer optimizer(model, {}, std::move(comm));
      zc::load(optimizer, scratch / name);
      CHECK(optimizer.loss_scale() == 4);
      CHECK(optimizer.policy<OwnScaler>().overflowed);
      CHECK(optimizer.policy<OwnPlacement>().seen == (optimizer.rank() < 2 ? optimizer.rank() + 0.5 : 0));
    });
  }
  run({}, description, [&](const Trainer& t) {
    t.step_with(std::numeric_limits<float>::infinity());
    CHECK(zc::load(t.optimizer, scratch / "now").unrestored_policies() == Names{"Scaler", "Placement"});
    CHECK(t.rig.loss_scale() == 2);
  });
}

/// The files in version_1 never change. They were saved by 2 ranks at stage 3, with AdamW at a rate of 0.01 and no
/// decay, after two steps with a gradient of 0.5, an overflow, and then the writes and the freeze that this checks.
TEST_CASE("a checkpoint of version 1 loads") {
  const Description model{{{.name = "weight", .shape = {4, 128}, .group = 1},
                           {.name = "frozen", .shape = {}, .unit = 1},
                           {.name = "base", .shape = {3}, .trainable = false}}};
  run({3}, model, [&](const Trainer& t) {
    const zc::LoadResult result = zc::load(t.optimizer, fs::path(CHECKPOINT_TEST_FOLDER) / "version_1");
    CHECK(result.user_data() == std::vector<std::byte>(t.rank() < 2 ? 1 : 0, static_cast<std::byte>('a' + t.rank())));
    CHECK(t.rig.loss_scale() == 2);
    CHECK(t.optimizer.frozen(zc::ParamId(1)));
    CHECK(t.read("frozen") == Values{-3});
    CHECK(t.read("base") == Values{1, 2, 3});
    Values weight(512);
    for (std::size_t i = 0; i < weight.size(); ++i) weight[i] = static_cast<float>(i) / 199;
    CHECK(t.read("weight") == weight);

    t.step_with(0);
    const double mean = 0.9 * (1 - 0.9 * 0.9) * 0.5 / (1 - std::pow(0.9, 3));
    const double square = 0.999 * (1 - 0.999 * 0.999) * 0.25 / (1 - std::pow(0.999, 3));
    for (float& value : weight) value -= static_cast<float>(0.01 * mean / std::sqrt(square));
    CHECK(largest_gap(t.read("weight"), weight) < 1e-6);
  });

  using C = zc::Config;
  for (const C::Master master :
       {C::Master::split, C::Master::f32, C::Master::cast_on_gather, C::Master::split24, C::Master::none}) {
    for (const C::Moments moments : {C::Moments::f32, C::Moments::compact}) {
      const Composition composition = harness::composition_of({.master = master, .moments = moments});
      run({2, {.stage = 3}, &composition}, model, [&](const Trainer& t) {
        zc::load(t.optimizer, fs::path(CHECKPOINT_TEST_FOLDER) / "version_1");
        const double last_bit = master == C::Master::none ? 0x1p-6 : 0x1p-14;  // of the largest weight
        Values weight = t.read("weight");
        for (std::size_t i = 0; i < weight.size(); ++i)
          REQUIRE(std::abs(weight[i] - static_cast<double>(i) / 199) <= last_bit / 2);
        t.step_with(0);
        const Values moved = t.read("weight");
        const double mean =
            std::transform_reduce(weight.begin(), weight.end(), moved.begin(), 0.0, std::plus(), std::minus()) / 512;
        CHECK(mean == doctest::Approx(0.00773).epsilon(0.1).scale(0));  // as above
      });
    }
  }
}

}  // namespace
}  // namespace checkpoint_test
