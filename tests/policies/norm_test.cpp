#include <limits>
#include <memory>

#include "policies/flat_model.hpp"

namespace {

/// Some of a ThreadComm's ranks, as a communicator of their own.
struct Team {
  zc::ThreadComm all;
  std::vector<int> members;

  [[nodiscard]] int rank() const { return static_cast<int>(std::ranges::find(members, all.rank()) - members.begin()); }
  [[nodiscard]] int size() const { return static_cast<int>(members.size()); }
  void connect(const zc::ConnectContext& context) { all.connect(context); }

  auto start(zc::Exchange exchange) {
    for (auto* messages : {&exchange.sends, &exchange.receives}) {
      for (zc::Message& message : *messages) message.peer = members.at(static_cast<std::size_t>(message.peer));
    }
    return all.start(exchange);
  }
};

/// Two parts of a model, each on two data-parallel ranks. Parameter 0 is split between the parts, and 1 is in both.
void on_two_parts(const std::function<void(zc::OptimizerBase&, int rank, int part)>& body) {
  using Norm = zc::ModelParallelNorm<Team>;
  using P = zc::Policies<zc::Precision<float>, zc::Update<zc::Sgd>, zc::Comm<Team>, zc::Norm<Norm>,
                         zc::Scaler<zc::DynamicScale>>;
  zc::run_on_threads(4, [&](zc::ThreadComm world) {
    const int part = world.rank() / 2;
    Flat model{{1, 1}};
    zc::ShardedOptimizer<Flat, P> opt(model, {.groups = {{.lr = 1}}, .max_grad_norm = 6.5, .timeout = zc::Seconds(60)},
                                      Team{world, {2 * part, 2 * part + 1}}, zc::DynamicScale({.initial = 2}),
                                      Norm(Team{world, {world.rank() % 2, world.rank() % 2 + 2}},
                                           [](zc::ParamId param) { return param.index() == 1; }));
    body(opt, world.rank(), part);
  });
}

}  // namespace

TEST_CASE("MaxNorm clips by the largest element of the mean") {
  zc::run_on_threads(2, [](zc::ThreadComm comm) {
    Flat model{{200, 1}};
    FlatOptimizer<zc::Norm<zc::MaxNorm>> opt(model, {.groups = {{.lr = 1}}, .max_grad_norm = 2}, comm);
    std::vector<float> gradient(200, 1);
    gradient[199] = comm.rank() == 0 ? -20 : 4;
    give(opt, {gradient, {6}});
    CHECK(opt.step().grad_norm() == 8);
    CHECK(opt.read(zc::ParamId(1))[0] == doctest::Approx(-1.5));
  });
}

TEST_CASE("a model-parallel norm spans the parts, and counts a replicated parameter once") {
  on_two_parts([](zc::OptimizerBase& opt, int, int part) {
    give(opt, {{part == 0 ? 6.0F : 8.0F}, {24}});
    CHECK(opt.step().grad_norm() == 13);
    CHECK(opt.read(zc::ParamId(0))[0] == doctest::Approx(part == 0 ? -1.5 : -2));
    CHECK(opt.read(zc::ParamId(1))[0] == doctest::Approx(-6));
  });
}

TEST_CASE("the parts of a model overflow, veto and discard together") {
  on_two_parts([](zc::OptimizerBase& opt, int rank, int) {
    give(opt, {{1}, {rank == 3 ? std::numeric_limits<float>::quiet_NaN() : 1}});
    CHECK(opt.step().outcome() == zc::StepOutcome::overflowed);
    CHECK(opt.loss_scale() == 1);

    give(opt, {{1}, {1}});
    CHECK((rank == 2 ? opt.prepare_step().skip() : opt.step()).outcome() == zc::StepOutcome::vetoed);
    give(opt, {{1}, {1}});
    CHECK((rank == 1 ? opt.discard_gradients() : opt.step()).outcome() == zc::StepOutcome::discarded);

    give(opt, {{1}, {1}});
    CHECK(opt.step().applied());
    CHECK(opt.read(zc::ParamId(0))[0] == -1);
  });
}
