#include "rules/on_host.hpp"

namespace rules {
namespace {

TEST_CASE("Lamb moves a sharded parameter by its rate times its norm, and holds no buffer of its size") {
  constexpr std::int64_t size = 40'000;
  const Problem problem{{{"table", {size}, lamb}}};
  const Reference start(problem, usual_options(), 1, 0);
  on_ranks({4, {.stage = 3}}, problem, usual_options(), [&](UsualOptimizer& opt) {
    hand_over(opt, problem, 1);
    const std::int64_t before = opt.memory().total_bytes();
    REQUIRE(opt.step().applied());
    CHECK(opt.memory().total_bytes() == before);
    Exact change = start.params[0].weight;
    const Values weights = opt.read(zc::ParamId(0));
    for (std::size_t i = 0; i < change.size(); ++i) change[i] -= double{weights[i]};
    CHECK(norm_of(change) == doctest::Approx(0.03 * norm_of(start.params[0].weight)).epsilon(1e-6));
  });
}

TEST_CASE("Lamb takes AdamW's step from weights that are all zero") {
  const Problem problem{{{"bias", {300}, lamb}}};
  on_ranks({2}, problem, usual_options(), [&](UsualOptimizer& opt) {
    opt.write(zc::ParamId(0), Values(300));
    train(opt, problem, 1, 1);
    CHECK(std::ranges::max(opt.read(zc::ParamId(0))) == doctest::Approx(0.03).epsilon(1e-4).scale(0));
  });
}

}  // namespace
}  // namespace rules
