#include <atomic>
#include <mutex>

#include <zerocore/layout/bundle.hpp>

#include "rules/on_host.hpp"

namespace rules {
namespace {

TEST_CASE("each group follows its own rule's reference in double, at every stage and with any number of passes") {
  for (const Ranks& ranks : every_sharding) {
    for (const int passes : {1, 3}) {
      const Problem problem{.passes = passes};
      Options options = usual_options();
      options.overlap = passes == 1;
      const Reference reference(problem, options, ranks.count, 5);
      std::vector<std::vector<Values>> found(static_cast<std::size_t>(ranks.count));
      on_ranks(ranks, problem, options, [&](UsualOptimizer& opt) {
        train(opt, problem, 1, 5);
        const auto& masters = found[static_cast<std::size_t>(opt.rank())] = masters_of(opt);
        reference.check(masters, 1e-4);
        const zc::Weights weights = opt.gather(zc::UnitId(2));
        CHECK(std::ranges::equal(weights.view<float>(zc::ParamId(6)), masters[6]));
      });
      CHECK_MESSAGE(std::ranges::count(found, found[0]) == ranks.count, "replicas differ");
    }
  }
}

TEST_CASE("a matrix that tensor parallelism has cut gives the uncut result, along any axis") {
  const Problem problem{
      .specs =
          {{.name = "rows", .shape = {18, 40}, .part = {.axis = 0, .parts = 2}},
           {.name = "columns", .shape = {21, 30}, .group = nor_muon, .part = {.axis = 1, .parts = 2}},
           {.name = "whole", .shape = {5, 30}},
           {.name = "qkv", .shape = {36, 16}, .matrices = {{12, 16, 3}}, .part = {.parts = 2, .segments = 3}},
           {.name = "heads", .shape = {48, 16}, .group = nor_muon, .matrices = {{16, 16, 3}}, .part = {.parts = 2}},
           {.name = "gpt2",
            .shape = {12, 36},
            .matrices = {{12, 12, 3}},
            .part = {.axis = 1, .parts = 2, .segments = 3},
            .along_columns = true},
           {.name = "experts", .shape = {3, 10, 26}, .matrices = {{10, 26, 3}}, .part = {.axis = 2, .parts = 2}}},
      .ranks_differ = false};
  const Reference reference(problem, usual_options(), 1, 3);
  for (const Ranks& ranks :
       {Ranks{2}, {4, {.stage = 0}}, {4, {.stage = 3}, true}, {6, {.stage = 1}}, {8, {.stage = 2, .shards = 2}}}) {
    on_ranks(ranks, problem, usual_options(), [&](UsualOptimizer& opt) {
      train(opt, problem, 1, 3);
      reference.check(masters_of(opt), 1e-4);
    });
  }
}

TEST_CASE("matrices of one shape share no more scratch than was reserved when one between them has no gradient") {
  // In order of cost. "rare" has no gradient in step 2.
  const Problem problem{{{.name = "qkv", .shape = {16, 48}, .matrices = {{16, 16, 3}}, .along_columns = true},
                         {"rare", {16, 32}},
                         {"projection", {16, 16}}}};
  Options options = usual_options();
  options.chunk_bytes = 0;
  on_ranks({}, problem, options, [&](UsualOptimizer& opt) {
    train(opt, problem, 1, 2);
    Reference(problem, options, 1, 2).check(masters_of(opt), 1e-4);
  });
  const zc::detail::Bundle first{.param{}, .shapes = {{16, 16, 3}}},
      third{.param{}, .shapes = {{16, 16}}, .in_owned = 2};
  CHECK(zc::detail::batches_of({&first, &third}).size() == 2);
}

TEST_CASE("each matrix is orthogonalised once in a step, on one rank, and not at all without a gradient") {
  struct Counter {
    std::atomic<int>* batches;

    void begin(const zc::Event& event) const { *batches += event.activity == zc::Activity::transform ? 1 : 0; }
    static void end(const zc::Event&) {}
  };
  // No two have one shape, so each is a batch.
  Problem problem{{{"a", {4, 40}}, {"b", {5, 40}}, {"c", {6, 40}}, {"rare", {7, 40}}}, 3};
  for (const Ranks& ranks : every_sharding) {
    std::atomic<int> batches = 0;
    zc::run_on_threads(ranks.count, [&](const zc::ThreadComm& comm) {
      zc::ShardedOptimizer<Problem, OnThreads<zc::Update<Rules>, zc::Observer<Counter>>> opt(
          problem, usual_options(), comm, Cut{ranks.plan}, Counter{&batches});
      train(opt, problem, 1, 2);
    });
    CHECK_MESSAGE(batches == 4 + 3, ranks);
  }
}

TEST_CASE("a parameter that Muon cannot take is refused by name, on every rank") {
  const auto construct = [](const zc::ParamSpec& spec) {
    on_ranks({2}, {{spec}}, usual_options(), [](UsualOptimizer&) {});
  };
  CHECK_REFUSED(construct({"bias", {8}}), "parameter 'bias' has 1 dimension, but the rule of its group, 0, works on");
  CHECK_REFUSED(construct({"filters", {8, 3, 3}}), "declare the matrices that it holds");
  CHECK_REFUSED(construct({.name = "qkv", .shape = {9, 3}, .matrices = {{3, 3, 2}}}), "'qkv' hold only 18 of its 27");
  CHECK_REFUSED(construct({.name = "qkv", .shape = {9, 3}, .matrices = {{INT64_MAX, 3, 2}}}), "more than its 27");
  CHECK_REFUSED(construct({.name = "qkv", .shape = {9, 3}, .matrices = {{-9, -3}}}), "need positive rows");
  CHECK_REFUSED(construct({.name = "qkv", .shape = {9, 3}, .matrices = {{3, 3, 3}}, .along_columns = true}),
                "each of them all its rows");
  CHECK_NOTHROW(construct({.name = "mask", .shape = {8}, .trainable = false}));
}

TEST_CASE("ranks that declare other matrices are told so") {
  zc::run_on_threads(2, [](const zc::ThreadComm& comm) {
    Problem problem{
        {{.name = "qkv", .shape = {6, 4}, .matrices = {{comm.rank() == 0 ? 2 : 3, 4, comm.rank() == 0 ? 3 : 2}}}}};
    CHECK_REFUSED(UsualOptimizer(problem, usual_options(), comm), "on rank 0 'qkv' holds 3 matrices of 2 x 4");
  });
}

TEST_CASE("a gradient of zeros only decays a matrix, and a huge or tiny one moves it as any other does") {
  const auto after_a_step = [](double factor, bool zeros) {
    Options options = usual_options();
    options.max_grad_norm.reset();
    std::get<zc::Muon::Hyper>(options.groups[muon]).eps = 0;
    const Problem problem{{{"w", {6, 30}}}};
    Values result;
    on_ranks({}, problem, options, [&](UsualOptimizer& opt) {
      hand_over(opt, problem, 1, [&](void* to, const void* from, std::size_t bytes) {
        zeros ? std::memset(to, 0, bytes) : std::memcpy(to, from, bytes);
      });
      REQUIRE(opt.step({.gradient_factor = factor}).applied());
      result = opt.read(zc::ParamId(0));
    });
    return result;
  };
  CHECK(after_a_step(1, true)[7] == doctest::Approx(Problem::noise(0, 7) * (1 - 0.02 * 0.1)));
  CHECK(after_a_step(0x1p90, false) == after_a_step(1, false));
  CHECK(after_a_step(0x1p-90, false) == after_a_step(1, false));
}

#if ZEROCORE_EVERY_COMPOSITION
TEST_CASE(
    "Muon and Lamb follow the reference under the small storages, and Muon's bits do not depend on the sharding") {
  using Small = OnThreads<zc::Update<Rules>, zc::Precision<zc::bf16, zc::bf16>,
                          zc::Storage<zc::Split24Master, zc::CompactMoments>>;
  const Problem problem{.ranks_differ = false};
  Options options = usual_options();
  options.max_grad_norm.reset();
  std::vector<Values> alone;
  for (const Ranks& ranks : {Ranks{1}, Ranks{4, {.stage = 3}}, Ranks{4, {.stage = 1, .shards = 2}}}) {
    on_ranks<Small>(ranks, problem, options, [&](auto& opt) {
      train(opt, problem, 1, 5);
      const std::vector<Values> masters = masters_of(opt);
      Reference(problem, options, 1, 5).check(masters, 0.1);
      if (ranks.count == 1) alone = masters;
      for (std::size_t p = 0; p < masters.size(); ++p)
        CHECK((problem.specs[p].group == lamb || masters[p] == alone[p]));
    });
  }
}
#endif

}  // namespace
}  // namespace rules
