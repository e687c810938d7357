#include "checkpoint/files.hpp"
#include "rules/on_host.hpp"

namespace rules {
namespace {

TEST_CASE("a group holds only its own rule's moments, and plan knows it") {
  const Problem problem{{{"matrix", {64, 64}}, {"bias", {1024}, adamw}}};
  zc::Manifest manifest;
  problem.describe(manifest);
  const zc::Plan plan = zc::plan<Usual>(manifest, 2, usual_options());
  CHECK(plan.bytes(zc::MemoryKind::moments) == (4 * 64 * 64 + 8 * 1024) / 2);
  // Halves of the gradients and weights, in bf16; and half of the matrix back to the rank that does not own it.
  CHECK(plan.sent_bytes() == 2 * (64 * 64 + 1024) + 4 * 64 * 64 / 2);
  on_ranks({2}, problem, usual_options(), [&](UsualOptimizer& opt) {
    CHECK(opt.memory().state_bytes() == plan.state_bytes());
    if (opt.rank() == 0) CHECK(opt.memory().bytes(zc::MemoryKind::buffers) <= plan.bytes(zc::MemoryKind::buffers));
  });
  Options one_group = usual_options();
  one_group.groups.resize(1);
  CHECK_REFUSED(zc::plan<Usual>(manifest, 2, one_group), "'bias' is in the unknown group 1");
}

TEST_CASE("NorMuon keeps one more value for each row, on one rank") {
  const Problem problem{{{"a", {64, 128}, nor_muon}, {"b", {64, 128}, nor_muon}}};
  on_ranks({2}, problem, usual_options(), [&](UsualOptimizer& opt) {
    CHECK(opt.memory().bytes(zc::MemoryKind::moments) == 4 * (64 * 128 + 64));
    CHECK(zc::plan<Usual>(opt.manifest(), 2, usual_options()).state_bytes() == opt.memory().state_bytes());
  });
}

TEST_CASE("Muon and Lamb follow their references in units that live on some ranks only") {
  const Problem problem{.owners = {{1, 3}, {0, 1, 2}, {2}, {0, 1, 2, 3}, {1, 2}}};
  const Reference reference(problem, usual_options(), 4, 3);
  for (const int stage : {1, 3}) {
    on_ranks({4, {.stage = stage}}, problem, usual_options(), [&](UsualOptimizer& opt) {
      train(opt, problem, 1, 3);
      reference.check(masters_of(opt), 1e-4);
    });
  }
}

TEST_CASE("a group's settings can change between steps, but not its rule") {
  const Problem problem;
  on_ranks({2}, problem, usual_options(), [&](UsualOptimizer& opt) {
    opt.set_learning_rate(0.5);
    CHECK(std::get<zc::Muon::Hyper>(opt.group(muon)).lr == 0.5);
    CHECK(opt.setting(lamb, "eps") == 1e-6);
    CHECK_REFUSED(opt.setting(muon, "beta1"), "has no setting 'beta1'");
    // Its settings have the same names and values, so only the rule's name tells the ranks apart.
    if (opt.rank() == 1) opt.group(adamw) = zc::Lamb::Hyper{.lr = 0.5, .eps = 1e-8};
    hand_over(opt, problem, 1);
    CHECK_REFUSED(opt.step(), "on rank 0 the rule of group 1 is zerocore::AdamW");
    opt.group(adamw) = zc::Lamb::Hyper{};
    hand_over(opt, problem, 1);
    CHECK_REFUSED(opt.step(), "keeps the rule that it was constructed with");
    opt.group(adamw) = zc::AdamW::Hyper{};
    train(opt, problem, 1, 1);
  });
}

void check_near(const Values& found, const Exact& expected, double share = 1e-6) {
  REQUIRE(found.size() == expected.size());
  Exact error = expected;
  for (std::size_t i = 0; i < error.size(); ++i) error[i] -= double{found[i]};
  CHECK(norm_of(error) <= share * norm_of(expected));
}

TEST_CASE("moments, reduced gradients and their norms can be read whole, at every stage") {
  for (const Ranks& ranks : every_sharding) {
    const Problem problem{.passes = ranks.plan.stage == 3 ? 2 : 1};
    const Reference reference(problem, usual_options(), ranks.count, 2);
    on_ranks(ranks, problem, usual_options(), [&](UsualOptimizer& opt) {
      train(opt, problem, 1, 1);
      CHECK_REFUSED(opt.read_gradient(zc::ParamId(0)), "must come between prepare_step() and apply()");
      hand_over(opt, problem, 2);
      zc::PreparedStep step = opt.prepare_step({.diagnostics = true});
      for (std::size_t p = 0; p < problem.specs.size(); ++p) {
        check_near(opt.read_gradient(zc::ParamId(p)), reference.params[p].gradient);
        CHECK(step.preview().grad_norm(zc::ParamId(p)) == doctest::Approx(norm_of(reference.params[p].gradient)));
      }
      step.apply();
      check_near(opt.read_moment(zc::ParamId(0), "momentum_buffer"), reference.params[0].mean);
      check_near(opt.read_moment(zc::ParamId(1), "exp_avg"), reference.params[1].mean);
      check_near(opt.read_moment(zc::ParamId(5), "exp_avg_sq"), reference.params[5].square);
      for (const std::size_t p : {13U, 14U, 15U})
        check_near(opt.read_moment(zc::ParamId(p), "second_momentum_buffer"), reference.params[p].rows, 1e-4);
      CHECK_REFUSED(opt.read_moment(zc::ParamId(0), "exp_avg"), "it has 'momentum_buffer'");
      CHECK_REFUSED(opt.read_moment(zc::ParamId(11), "exp_avg"), "it has none");
    });
  }
}

TEST_CASE("a gradient is read with its factor, and not in a step that overflowed") {
  const Problem problem{{{"bias", {3}, adamw}}};
  on_ranks({}, problem, usual_options(), [&](UsualOptimizer& opt) {
    hand_over(opt, problem, 1);
    zc::PreparedStep scaled = opt.prepare_step({.gradient_factor = 0.25});
    CHECK(opt.read_gradient(zc::ParamId(0))[2] == problem.gradient(0, 1, 0, 0)[2] / 4);
    scaled.skip();
    hand_over(opt, problem, 1, [](void* to, const void*, std::size_t bytes) { std::memset(to, 0xff, bytes); });
    const zc::PreparedStep overflowed = opt.prepare_step();
    CHECK_REFUSED(opt.read_gradient(zc::ParamId(0)), "overflowed or was discarded");
  });
}

TEST_CASE("a checkpoint of several rules resumes to the same bits, on other ranks too, and not under other rules") {
  const checkpoint_test::Scratch folder;
  Problem problem;
  const Reference reference(problem, usual_options(), 2, 4);
  on_ranks({2, {.stage = 3}}, problem, usual_options(), [&](UsualOptimizer& opt) {
    train(opt, problem, 1, 2);
    zc::save(opt, folder.path());
    train(opt, problem, 3, 4);
    const std::vector<Values> masters = masters_of(opt);
    opt.group(rescaled_muon) = zc::Muon::Hyper{};
    zc::load(opt, folder.path());
    train(opt, problem, 3, 4);
    CHECK(masters_of(opt) == masters);
  });
  on_ranks({2, {.stage = 0}}, problem, usual_options(), [&](UsualOptimizer& opt) {
    zc::load(opt, folder.path());
    train(opt, problem, 3, 4);
    reference.check(masters_of(opt), 1e-4);
  });
  problem.specs[0].group = adamw;
  on_ranks({3}, problem, usual_options(), [&](UsualOptimizer& opt) {
    CHECK_THROWS_WITH_AS(zc::load(opt, folder.path(), {.keep_group_settings = true}),
                         doctest::Contains("its moments for 'wide' are 'momentum_buffer'"), zc::CheckpointError);
  });
}

#if ZEROCORE_EVERY_COMPOSITION
TEST_CASE("a Config gives each group its rule, with the template's bits and plan") {
  using Rule = zc::Config::Rule;
  Problem problem;
  const Options options = usual_options();
  zc::Config config{
      .rule = Rule::muon,
      .options = {.max_grad_norm = 20, .chunk_bytes = options.chunk_bytes, .threads = 1, .fp32_matrices = true}};
  config.options.groups = {
      {.lr = 0.02},
      {.lr = 0.01, .eps = 1e-3, .rule = Rule::adamw},
      {.lr = 0.03, .rule = Rule::lamb},
      {.lr = 0.01, .momentum = 0.8, .nesterov = false, .ns_steps = 4, .match_rms_adamw = true, .polar_express = true},
      {.lr = 0.02, .beta2 = 0.8, .rule = Rule::normuon}};
  zc::run_on_threads(2, [&](const zc::ThreadComm& comm) {
    UsualOptimizer composed(problem, options, comm);
    zc::AnyOptimizer chosen(problem, config, comm);
    train(composed, problem, 1, 3);
    train(chosen, problem, 1, 3);
    CHECK(masters_of(chosen) == masters_of(composed));
    CHECK(zc::plan(chosen.manifest(), 2, config).total_bytes() ==
          zc::plan<Usual>(chosen.manifest(), 2, options).total_bytes());
  });
  config.options.groups[adamw].ns_steps = 3;
  CHECK_REFUSED(zc::AnyOptimizer(problem, config), "group 1 sets ns_steps, which the rule 'adamw' does not have");
}
#endif

}  // namespace
}  // namespace rules
