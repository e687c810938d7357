#include "checkpoint/files.hpp"
#include "rules/on_host.hpp"

namespace rules {
namespace {

Options averaging() {
  Options options = usual_options();
  options.average_decay = 0.75;
  return options;
}

std::vector<Values> average_of(zc::OptimizerBase& opt) {
  opt.use_average(true);
  std::vector<Values> average = masters_of(opt);
  opt.use_average(false);
  return average;
}

TEST_CASE("the moving average follows the reference, the model sees it on request, and training goes on untouched") {
  const Problem problem;
  for (const Ranks& ranks : every_sharding) {
    const Reference reference(problem, averaging(), ranks.count, 4);
    on_ranks(ranks, problem, averaging(), [&](UsualOptimizer& opt) {
      if (opt.rank() == 0)
        CHECK(opt.memory().state_bytes() ==
              zc::plan<Usual>(opt.manifest(), ranks.count, averaging(), Cut{ranks.plan}).state_bytes());
      train(opt, problem, 1, 2);
      const std::vector<Values> masters = masters_of(opt);
      opt.use_average(true);
      const Values average = opt.read(zc::ParamId(6));
      CHECK(std::ranges::equal(opt.gather(zc::UnitId(2)).view<float>(zc::ParamId(6)), average));
      opt.use_average(false);
      CHECK(masters_of(opt) == masters);
      CHECK(std::ranges::equal(opt.gather(zc::UnitId(2)).view<float>(zc::ParamId(6)), masters[6]));
      train(opt, problem, 3, 4);
      reference.check(masters_of(opt), 1e-4);
      reference.check(average_of(opt), 1e-4, &Reference::Param::average);
    });
  }
}

TEST_CASE("nothing trains, saves or overwrites the weights while the average stands in for them") {
  const checkpoint_test::Scratch folder;
  const Problem problem;
  on_ranks({2}, problem, averaging(), [&](UsualOptimizer& opt) {
    hand_over(opt, problem, 1);
    CHECK_REFUSED(opt.use_average(true), "with gradients pending");
    opt.step();
    opt.use_average(true);
    const char* const remedy = "call use_average(false) first";
    CHECK_REFUSED(opt.begin_pass(), remedy);
    CHECK_REFUSED(opt.step(), remedy);
    CHECK_REFUSED(opt.write(zc::ParamId(1), Values(300)), remedy);
    CHECK_REFUSED(zc::save(opt, folder.path()), remedy);
    CHECK_REFUSED(zc::load(opt, folder.path()), remedy);
  });
  on_ranks({}, problem, usual_options(),
           [&](UsualOptimizer& opt) { CHECK_REFUSED(opt.use_average(true), "set Options::average_decay"); });
  Options options = averaging();
  options.average_decay = 1;
  CHECK_REFUSED(on_ranks({}, problem, options, [](UsualOptimizer&) {}), "average_decay is 1");
}

TEST_CASE("the average is exported and resumed, and starts again from weights that come without one") {
  const checkpoint_test::Scratch folder;
  const Problem problem;
  std::vector<Values> masters, average;
  on_ranks({2, {.stage = 3}}, problem, averaging(), [&](UsualOptimizer& opt) {
    train(opt, problem, 1, 3);
    zc::save(opt, folder / "with");
    const auto found = std::pair(masters_of(opt), average_of(opt));
    if (opt.rank() == 0) std::tie(masters, average) = found;
    opt.use_average(true);
    zc::export_weights(opt, folder / "average.safetensors", {.type = zc::ExportType::f32});
  });
  REQUIRE(masters != average);
  on_ranks({}, problem, usual_options(), [&](UsualOptimizer& opt) {
    CHECK_THROWS_WITH_AS(zc::load(opt, folder / "with"), doctest::Contains("allow_lost_average"), zc::CheckpointError);
    CHECK(zc::load(opt, folder / "with", {.allow_lost_average = true}).unrestored_policies() ==
          std::vector<std::string>{"average"});
    zc::save(opt, folder / "without");
  });
  on_ranks({3, {.stage = 1}}, problem, averaging(), [&](UsualOptimizer& opt) {
    opt.write(zc::ParamId(1), Values(300, 2));
    CHECK(average_of(opt)[1] == Values(300, 2));
    CHECK(zc::load(opt, folder / "with").unrestored_policies().empty());
    opt.write(zc::ParamId(1), Values(300, 2));  // of a parameter that has trained, as a clamp would
    CHECK(average_of(opt) == average);
    zc::load(opt, folder / "without");
    CHECK(average_of(opt) == masters);
    zc::import_weights(opt, folder / "average.safetensors");
    CHECK(masters_of(opt) == average);
    CHECK(average_of(opt) == average);
  });
}

}  // namespace
}  // namespace rules
