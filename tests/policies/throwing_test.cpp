// Policies that throw in the middle of a step.
#include "policies/flat_model.hpp"

namespace {

/// It refuses a rate of 2 at once, and a rate of 3 only at a parameter's second step.
struct PickySgd : zc::Sgd {
  static Coefficients prepare(const zc::UpdateContext<Hyper>& context) {
    if (context.hyper.lr == 2 || (context.hyper.lr == 3 && context.step == 2)) throw zc::UsageError("a bad rate");
    return Sgd::prepare(context);
  }
};

void with_picky_rule(int ranks, const std::function<void(zc::OptimizerBase&, double& rate)>& body) {
  using P = zc::Policies<zc::Precision<float>, zc::Update<PickySgd>, zc::Comm<zc::ThreadComm>>;
  zc::run_on_threads(ranks, [&](zc::ThreadComm comm) {
    Flat model{{1}};
    zc::ShardedOptimizer<Flat, P> opt(model, {.groups = {{.lr = 1}}}, comm);
    give(opt, {{1}});
    opt.step();
    give(opt, {{1}});
    body(opt, opt.group(0).lr);
  });
}

}  // namespace

TEST_CASE("a rule that refuses its settings drops the step on all ranks, and training goes on") {
  with_picky_rule(2, [](zc::OptimizerBase& opt, double& rate) {
    rate = 2;
    CHECK_THROWS_WITH_AS(opt.step(), "a bad rate", zc::UsageError);
    rate = 1;
    give(opt, {{4}});
    CHECK(opt.step().grad_norm() == 4);
    CHECK(opt.read(zc::ParamId(0)) == std::vector{-5.0F});
  });
}

TEST_CASE("a rule that refuses a later step count does so before anything has changed") {
  with_picky_rule(2, [](zc::OptimizerBase& opt, double& rate) {
    rate = 3;
    CHECK_THROWS_WITH_AS(opt.step(), "a bad rate", zc::UsageError);
    CHECK(opt.read(zc::ParamId(0)) == std::vector{-1.0F});
    CHECK(opt.step_count(zc::ParamId(0)) == 1);
  });
}

TEST_CASE("a policy that throws once the step has begun to change things ends the optimizer") {
  struct Failing : zc::NoScale {
    static void update(const zc::ScaleFeedback&) { throw zc::UsageError("no feedback, please"); }
  };
  zc::run_on_threads(1, [](zc::ThreadComm comm) {
    Flat model{{1}};
    FlatOptimizer<zc::Scaler<Failing>> opt(model, {}, comm);
    give(opt, {{1}});
    CHECK_THROWS_WITH_AS(opt.step(), "a step failed halfway: no feedback, please", zc::Error);
    CHECK_THROWS_AS(static_cast<void>(opt.read(zc::ParamId(0))), zc::CommError);
  });
}
