#include <random>

#include "checkpoint/trainer.hpp"

namespace checkpoint_test {
namespace {

using Names = std::vector<std::string>;

TEST_CASE("resuming after any step is bit-identical to never stopping") {
  for (const Cluster& cluster : {Cluster{Kind::f16, 2, {.stage = 3}}, Cluster{Kind::bf16, 3, {.stage = 1}, 512},
                                 Cluster{Kind::f32_sgd, 2, {.stage = 0}}}) {
    const Scratch scratch;
    const Snapshot unbroken = state_after(cluster, varied_net(), [](const Trainer& t) { t.train(1, 12); });
    const Snapshot saving = state_after(cluster, varied_net(), [&](const Trainer& t) {
      for (int step = 0; step < 12; ++step) {
        t.save(scratch / "made/on/demand" / std::to_string(step));
        t.train(step + 1, step + 1);
      }
    });
    CHECK(differences(saving, unbroken) == "");
    for (int step = 0; step < 12; ++step) {
      const Snapshot resumed = state_after(cluster, varied_net().starting_at(9), [&](const Trainer& t) {
        CHECK(zc::load(t.optimizer, scratch / "made/on/demand" / std::to_string(step)).unrestored_policies().empty());
        t.train(step + 1, 12);
      });
      CHECK_MESSAGE(differences(resumed, unbroken) == "", cluster, ", after step ", step);
    }
  }
}

Cluster draw_cluster(Kind kind, std::mt19937& random) {
  const auto below = [&](int limit) { return static_cast<int>(random() % static_cast<unsigned>(limit)); };
  Cluster cluster{kind, 1 + below(4), {.stage = below(4)}, std::int64_t{256} << 4 * below(4)};
  if (cluster.ranks == 4) cluster.plan.shards = 2 * below(2);
  if (cluster.plan.stage == 3) cluster.plan.parameters_per_cut = below(2);
  return cluster;
}

TEST_CASE("a run that moves to another cluster at every step ends as one that never moved") {
  std::mt19937 random(5);
  Net net = varied_net();
  net.specs.push_back({.name = "several blocks and windows", .shape = {70'001}});
  for (const Kind kind : {Kind::bf16, Kind::f16}) {
    const Scratch scratch;
    const Snapshot unmoved = state_after({kind}, net, [](const Trainer& t) { t.train(1, 10); });
    Snapshot moved;
    for (int step = 1; step <= 10; ++step) {
      Net reordered = net.starting_at(static_cast<float>(step - 1));
      std::shuffle(reordered.specs.begin(), reordered.specs.end(), random);
      moved = state_after(draw_cluster(kind, random), reordered, [&](const Trainer& t) {
        if (step > 1) zc::load(t.optimizer, scratch.path());
        t.train(step, step);
        t.save(scratch.path());
      });
    }
    CHECK(differences(moved, unmoved) == "");
  }
}

TEST_CASE("empty, tiny and scalar parameters on more ranks than elements are saved and loaded") {
  const Net net{{{"a", {0}}, {"b", {1}}, {"c", {0}}, {"d", {2}}, {"e", {0}}, {"f", {}}}};
  const Snapshot unbroken = state_after({}, net, [](const Trainer& t) { t.train(1, 4); });
  for (int stage = 0; stage < 4; ++stage) {
    const Scratch scratch;
    const Cluster cluster{Kind::bf16, 4, {.stage = stage}};
    run(cluster, net, [&](const Trainer& t) {
      t.train(1, 2);
      t.save(scratch.path());
    });
    const Snapshot resumed = state_after(cluster, net.starting_at(9), [&](const Trainer& t) {
      zc::load(t.optimizer, scratch.path());
      t.train(4, 4);
    });
    CHECK(differences(resumed, unbroken) == "");
  }
}

TEST_CASE("another precision gets the same masters, rounds them its own way and keeps its own scaler") {
  for (const auto& [from, to] : {std::pair(Kind::f16, Kind::bf16), std::pair(Kind::bf16, Kind::f16)}) {
    const Scratch scratch;
    std::vector<float> masters;
    run({from}, varied_net(), [&](const Trainer& t) {
      t.train(1, 4);
      t.save(scratch.path());
      masters = t.read("embed");
    });
    run({to, 2, {.stage = 3}}, varied_net().starting_at(9), [&](const Trainer& t) {
      const float scale = t.optimizer.loss_scale();
      CHECK(zc::load(t.optimizer, scratch.path()).unrestored_policies() == Names{"Scaler"});
      CHECK(t.optimizer.loss_scale() == scale);
      CHECK(t.read("embed") == masters);
      const std::vector<float> weights = t.weights(t.id("embed"));
      for (std::size_t i = 0; i < masters.size(); ++i)
        CHECK(std::abs(weights[i] - masters[i]) <= std::abs(masters[i]) / 256);
    });
  }
}

TEST_CASE("a load drops weights that were prefetched, and a loss scale that was in force") {
  const Scratch scratch;
  run({Kind::f16, 2, {.stage = 3}}, varied_net(), [&](const Trainer& t) {
    t.train(1, 2);
    t.save(scratch.path());
    const Snapshot saved = t.snapshot();
    t.train(3, 6);
    static_cast<void>(t.weights(t.id("embed")));
    zc::load(t.optimizer, scratch.path());
    CHECK(differences(t.snapshot(), saved) == "");
  });
}

TEST_CASE("the count towards a stall is resumed too") {
  const Scratch scratch;
  run({}, varied_net(), [&](const Trainer& t) {
    for (int skips = 0; skips < 9; ++skips) t.train(3, 3);
    t.save(scratch.path());
  });
  run({}, varied_net(), [&](const Trainer& t) {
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
  run({Kind::bf16, 2}, varied_net(),
      [&](const Trainer& t) { t.save_with(scratch.path(), {.user_data = bytes_of_rank(t.rank())}); });
  run({Kind::bf16, 3}, varied_net(), [&](const Trainer& t) {
    const zc::LoadResult result = zc::load(t.optimizer, scratch.path());
    CHECK(result.saved_ranks() == 2);
    CHECK(result.user_data() == (t.rank() < 2 ? bytes_of_rank(t.rank()) : std::vector<std::byte>()));
  });
  CHECK(zc::read_user_data(scratch.path(), 1) == bytes_of_rank(1));
  check_mentions(error_of([&] { return zc::read_user_data(scratch.path(), 2); }), {"ranks 0 to 1"});
}

/// Saves `varied_net` after two steps, and runs `program` on two ranks with the model as `change` leaves it.
void with_changed_model(const std::function<void(Net&)>& change,
                        const std::function<void(const Trainer&, const fs::path&, const Snapshot&)>& program) {
  const Scratch scratch;
  const Snapshot saved = state_after({}, varied_net(), [&](const Trainer& t) {
    t.train(1, 2);
    t.save(scratch.path());
  });
  Net net = varied_net().starting_at(9);
  change(net);
  run({Kind::bf16, 2}, net, [&](const Trainer& t) { program(t, scratch.path(), saved); });
}

TEST_CASE("a different model is refused on every rank, by name, and nothing changes") {
  const std::pair<std::function<void(Net&)>, std::string> cases[] = {
      {[](Net& net) {
         net.specs[0].shape = {21, 37};
       },
       "'embed' the shape [37,21], but it must be [21,37]"},
      {[](Net& net) { net.specs[5].name = "new"; }, "lacks 'new' (see allow_missing). The model lacks 'rare'"},
      {[](Net& net) { net.specs[5].group = 1; }, "'rare' in group 0"},
      {[](Net& net) {
         net.specs.erase(net.specs.begin() + 5);
         net.aliases["rare"] = "embed";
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
  with_changed_model([](Net& net) { net.specs[5].name = "new"; },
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
  const auto change = [](Net& net) {
    net.specs[0] = {.name = "head", .shape = {37, 21}, .group = 1};
    net.aliases = {{"embed", "head"}};
  };
  with_changed_model(change, [](const Trainer& t, const fs::path& folder, const Snapshot& saved) {
    t.rate(0) = 0.5;
    zc::load(t.optimizer, folder, {.keep_group_settings = true});
    CHECK(t.rate(0) == 0.5);
    CHECK(t.snapshot().at("head") == saved.at("embed"));
  });
}

TEST_CASE("a parameter that has become trainable starts with no history") {
  with_changed_model([](Net& net) { net.specs[3].trainable = true; },
                     [](const Trainer& t, const fs::path& folder, const Snapshot&) {
                       t.train(1, 2);
                       zc::load(t.optimizer, folder);
                       CHECK(t.optimizer.step_count(t.id("base")) == 0);
                       const double before = t.read("base")[7];
                       t.backward([](zc::ParamId, std::size_t, float) { return -0.5F; });
                       t.optimizer.step();
                       // From moments of zero, AdamW's first step is the decay and then exactly the rate.
                       CHECK(t.read("base")[7] == doctest::Approx(before * (1 - 0.01 * 0.1) + 0.01).epsilon(1e-6));
                     });
}

TEST_CASE("the state of another update rule is refused") {
  const Scratch scratch;
  run({}, varied_net(), [&](const Trainer& t) { t.save(scratch.path()); });
  run({Kind::f32_sgd}, varied_net(), [&](const Trainer& t) {
    check_mentions(error_of([&] { zc::load(t.optimizer, scratch.path()); }),
                   {"another update rule", "momentum_buffer"});
  });
}

TEST_CASE("calls at the wrong time, or on which the ranks differ, are usage errors that leave no trace") {
  const Scratch scratch;
  run({Kind::bf16, 2}, varied_net(), [&](const Trainer& t) {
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
    t.backward([](zc::ParamId, std::size_t, float) { return 1.0F; });
    refused([&] { t.save(scratch / "bad"); }, "gradients pending");
    refused([&] { zc::load(t.optimizer, scratch / "good"); }, "gradients pending");
    CHECK(t.optimizer.step().applied());
  });
  CHECK(names_in(scratch.path()) == std::set<std::string>{"good"});
}

TEST_CASE("a name that is not UTF-8 is refused before anything is replaced") {
  const Scratch scratch;
  run({Kind::bf16, 2}, {{{"caf\xe9", {4}}}}, [&](const Trainer& t) {
    check_mentions(error_of([&] { t.save(scratch.path()); }), {"caf\xe9", "not UTF-8"});
  });
  CHECK(names_in(scratch.path()).empty());
}

struct CountingScaler {
  int steps = 0;
  [[nodiscard]] static float scale() { return 1; }
  void update(const zc::ScaleFeedback&) { ++steps; }
};
static_assert(!zc::detail::checkpoint::can_be_saved<CountingScaler>);

}  // namespace
}  // namespace checkpoint_test
