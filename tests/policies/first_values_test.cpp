// A model's first values are right on any number of ranks, or are refused.
#include <cmath>
#include <numeric>
#include <random>

#include "policies/flat_model.hpp"

namespace {

struct Drawn : Flat {
  std::function<void(zc::ParamId, std::int64_t, std::span<float>)> draw;
  bool on_rank_0 = false;

  void describe(zc::Manifest& m) const {
    Flat::describe(m);
    if (on_rank_0) m.initialize_on_rank_0();
  }
  void initialize(zc::ParamId param, std::int64_t offset, std::span<float> out) const { draw(param, offset, out); }
};

/// All parameters end to end, or the error.
std::pair<std::vector<float>, std::string> first_values(int ranks, int stage,
                                                        const std::function<Drawn(int rank)>& make) {
  using P =
      zc::Policies<zc::Precision<float>, zc::Update<zc::Sgd>, zc::Comm<zc::ThreadComm>, zc::Sharding<zc::ZeroStage>>;
  std::vector<std::pair<std::vector<float>, std::string>> seen(static_cast<std::size_t>(ranks));
  zc::run_on_threads(ranks, [&](zc::ThreadComm comm) {
    auto& [values, error] = seen[static_cast<std::size_t>(comm.rank())];
    Drawn model = make(comm.rank());
    try {
      zc::ShardedOptimizer<Drawn, P> opt(model, {}, comm, zc::ZeroStage(stage));
      for (std::size_t p = 0; p < model.sizes.size(); ++p)
        std::ranges::copy(opt.read(zc::ParamId(p)), std::back_inserter(values));
    } catch (const zc::UsageError& refusal) {
      error = refusal.what();
    }
  });
  for (const auto& [values, error] : seen) CHECK((values == seen[0].first && error.empty() == seen[0].second.empty()));
  return seen[0];
}

Drawn from_one_generator(std::vector<std::int64_t> sizes, unsigned seed) {
  return {{std::move(sizes)},
          [random = std::mt19937(seed)](zc::ParamId param, std::int64_t, std::span<float> out) mutable {
            std::normal_distribution<float> normal(0, 1 / static_cast<float>(1 + param.index()));
            for (float& value : out) value = normal(random);
          }};
}

}  // namespace

TEST_CASE("shards that repeat one another's random values are refused by name") {
  const auto seeded_at_each_call = [](int) {
    return Drawn{{{2048}},
                 [](zc::ParamId param, std::int64_t, std::span<float> out) { zc::fill_uniform(param, 0, out); }};
  };
  for (int stage = 1; stage <= 3; ++stage) {
    for (const std::vector<std::int64_t>& sizes : {std::vector<std::int64_t>{4096}, {7, 1000, 30, 1200}}) {
      const std::string error = first_values(2, stage, [&](int) { return from_one_generator(sizes, 1); }).second;
      CHECK(error.find("repeat those that another rank drew") != std::string::npos);
    }
    CHECK(first_values(4, stage, seeded_at_each_call).second.find("'0' repeat") != std::string::npos);
  }
}

TEST_CASE("constants, a pattern on purpose, generators seeded apart and unsharded values are accepted") {
  const auto periodic = [](zc::ParamId param, std::int64_t offset, std::span<float> out) {
    for (float& value : out) zc::fill_normal(param, offset++ % 128, {&value, 1});
  };
  CHECK(first_values(4, 3, [](int) { return Drawn{{{4096}}, Flat::initialize}; }).second.empty());
  CHECK(first_values(4, 3, [&](int) { return Drawn{{{4096}}, periodic}; }).second.empty());
  CHECK(first_values(4, 3, [](int rank) {
          return from_one_generator({4096}, static_cast<unsigned>(rank));
        }).second.empty());
  CHECK(first_values(4, 0, [](int) { return from_one_generator({4096}, 1); }).second.empty());
}

TEST_CASE("a model may take all its first values from rank 0") {
  std::vector<float> expected(1500);
  std::iota(expected.begin(), expected.end(), 0.0F);
  for (int stage = 0; stage <= 3; ++stage) {
    CHECK(first_values(3, stage, [](int rank) {
            const auto count = [rank, next = 0.0F](zc::ParamId, std::int64_t, std::span<float> out) mutable {
              REQUIRE(rank == 0);
              for (float& value : out) value = next++;
            };
            return Drawn{{{1024, 476}}, count, true};
          }).first == expected);
  }
}

TEST_CASE("the ready-made initializers have their distributions, and give the same on any number of ranks") {
  constexpr std::int64_t size = 40'000;
  const auto make = [](int) {
    return Drawn{{{size, size}}, [](zc::ParamId param, std::int64_t offset, std::span<float> out) {
                   param.index() == 0 ? zc::fill_normal(param, offset, out, {.mean = 1, .stddev = 2, .seed = 5})
                                      : zc::fill_uniform(param, offset, out, {.low = -1, .high = 3, .seed = 5});
                 }};
  };
  const std::vector<float> values = first_values(1, 3, make).first;
  CHECK(first_values(3, 3, make).first == values);
  const auto share_below = [&](std::int64_t param, float limit) {
    const auto first = values.begin() + param * size;
    return static_cast<double>(std::count_if(first, first + size, [&](float value) { return value < limit; })) / size;
  };
  for (const double z : {-2.0, -1.0, 0.0, 0.5, 2.0}) {  // 0.01 is four standard errors
    CHECK(std::abs(share_below(0, static_cast<float>(1 + 2 * z)) - std::erfc(-z / std::sqrt(2)) / 2) < 0.01);
    CHECK(std::abs(share_below(1, static_cast<float>(1 + z)) - (z + 2) / 4) < 0.01);
  }
}
