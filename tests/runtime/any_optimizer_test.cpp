#include <memory>

#include <zerocore/checkpoint.hpp>
#include <zerocore/runtime.hpp>

#include "checkpoint/files.hpp"
#include "engine/fixtures.hpp"
#include "runtime/training.hpp"
#include "support/doctest.hpp"

namespace runtime_test {
namespace {

using harness::check_throws;
using C = zc::Config;

/// Under `config`, and under the slots and instances that say the same.
template <class... Slots>
void check_same_as_template(C config, const auto&... instances) {
  using P = zc::Policies<zc::Comm<zc::ThreadComm>, Slots...>;
  config = with_two_groups(config);
  config.options.groups[1].weight_decay = 0.25;
  config.options.max_grad_norm = 0.1;
  const zc::Options<typename P::Update::Hyper> options{.groups = {{}, {.weight_decay = 0.25}}, .max_grad_norm = 0.1};
  zc::run_on_threads(2, [&](const zc::ThreadComm& comm) {
    Net net;
    zc::AnyOptimizer chosen(net, config, comm);
    zc::ShardedOptimizer<Net, P> composed(net, options, comm, instances...);
    CHECK(train(chosen) == train(composed));
    CHECK(chosen.loss_scale() == composed.loss_scale());
    CHECK(chosen.memory().state_bytes() == composed.memory().state_bytes());
    CHECK(zc::plan(chosen.manifest(), 2, config).total_bytes() ==
          zc::plan<P>(chosen.manifest(), 2, options, instances...).total_bytes());
  });
}

TEST_CASE("a Config gives the bits and the memory of the template that it names") {
  check_same_as_template<>({});
  check_same_as_template<zc::Precision<zc::f16, zc::f16>, zc::Sharding<zc::Zero3>, zc::Update<zc::Sgd>>(
      {.precision = C::Precision::f16, .sums = C::Sums::as_weights, .rule = C::Rule::sgd, .stage = 3});
#if ZEROCORE_EVERY_COMPOSITION
  check_same_as_template<zc::Storage<zc::CastOnGather>, zc::Update<zc::Lion>, zc::Norm<zc::MaxNorm>,
                         zc::Scaler<zc::StaticScale>, zc::Sharding<zc::HybridShard>>(
      {.master = C::Master::cast_on_gather,
       .rule = C::Rule::lion,
       .stage = 3,
       .shards = 1,
       .scaler = C::Scaler::fixed,
       .scale = {.initial = 8},
       .norm = C::Norm::max},
      zc::StaticScale(8), zc::HybridShard(1));
  check_same_as_template<zc::Storage<zc::Split24Master, zc::CompactMoments>>(
      {.master = C::Master::split24, .moments = C::Moments::compact});
#endif
}

TEST_CASE("an optimizer that is owned as an OptimizerBase sets rates, saves, and resumes as the other kind") {
  const checkpoint_test::Scratch scratch;
  Net net;
  const auto make = [&](bool chosen) -> std::unique_ptr<zc::OptimizerBase> {
    if (chosen) return std::make_unique<zc::AnyOptimizer>(net, with_two_groups());
    return std::make_unique<zc::ShardedOptimizer<Net>>(net, zc::Options<zc::AdamW::Hyper>{.groups = {{}, {}}});
  };
  for (const bool chosen : {false, true}) {
    const auto first = make(chosen), second = make(!chosen);
    first->set_learning_rate(0.5);
    first->set_setting(1, "beta2", 0.75);
    train(*first);
    chosen ? zc::save(*first, scratch / "chosen") : zc::save_in_background(*first, scratch / "composed").wait();
    zc::load(*second, scratch / (chosen ? "chosen" : "composed"));
    CHECK(second->learning_rate(1) == 0.5);
    CHECK(second->setting(1, "beta2") == 0.75);
    CHECK(train(*second) == train(*first));
  }
}

TEST_CASE("deleting through OptimizerBase tells the model") {
  struct : Net {
    int events = 0;
    void attached(const zc::OptimizerRef& optimizer) { events += optimizer->ranks(); }
    void detaching() { events += 10; }
  } net;
  std::unique_ptr<zc::OptimizerBase> opt = std::make_unique<zc::AnyOptimizer>(net, with_two_groups());
  CHECK(net.events == 1);
  opt.reset();
  CHECK(net.events == 11);
}

TEST_CASE("a group starts from its rule's defaults, and has only its rule's settings") {
  Net net;
  zc::AnyOptimizer adamw(net, with_two_groups());
  CHECK(adamw.group(0).weight_decay == 0.01);
  adamw.group(1).lr = 0.25;
  CHECK(adamw.learning_rate(1) == 0.25);
  check_throws([&] { adamw.set_setting(0, "momentum", 0.9); }, {"no setting 'momentum'", "'beta1'"});
  check_throws([&] { adamw.set_learning_rate(2, 0.1); }, {"unknown group 2"});
  adamw.group(0).momentum = 0.9;
  check_throws([&] { take_step(adamw); }, {"group 0 sets momentum", "'adamw'"});
  adamw.group(0).momentum = 0;
  CHECK(take_step(adamw).applied());

  C config = with_two_groups({.rule = C::Rule::sgd});
  zc::AnyOptimizer sgd(net, config);
  CHECK(sgd.group(0).weight_decay == 0);
  sgd.set_setting(0, "nesterov", 1);
  CHECK(sgd.group(0).nesterov);
  check_throws([&] { sgd.set_setting(0, "nesterov", 0.5); }, {"nesterov cannot be 0.5"});
  config.options.groups[1].eps = 0;
  check_throws([&] { zc::AnyOptimizer(net, config); }, {"group 1 sets eps", "'sgd'"});
}

TEST_CASE("ranks with different Configs, or a stray setting on one, all hear of it") {
  zc::run_on_threads(2, [](const zc::ThreadComm& comm) {
    Net net;
    const C config = with_two_groups({.rule = comm.rank() == 0 ? C::Rule::adamw : C::Rule::sgd});
    check_throws([&] { zc::AnyOptimizer(net, config, comm); }, {"AdamW", "Sgd"});
    zc::AnyOptimizer opt(net, with_two_groups(), comm);
    opt.group(0).momentum = comm.rank();
    check_throws([&] { take_step(opt); }, {"momentum"});
  });
}

TEST_CASE("a Config that cannot be had is refused, with the cause") {
  const auto refused = [](const C& config, std::initializer_list<std::string_view> words) {
    Net net;
    check_throws([&] { zc::AnyOptimizer(net, with_two_groups(config)); }, words);
  };
  refused({.device = C::Device::cuda}, {"ZEROCORE_RUNTIME_CUDA"});
  refused({.precision = C::Precision::f16, .master = C::Master::split}, {"'split' cannot hold f16"});
  refused({.placement = C::Placement::automatic}, {"needs a GPU"});
  refused({.stage = 4}, {"stage is 4"});
  refused({.shards = 2}, {"groups of 2 ranks"});
  refused({.rule = static_cast<C::Rule>(77)}, {"no rule number 77"});
  refused({.scaler = C::Scaler::fixed, .scale = {.initial = 0}}, {"loss scale is 0"});
}

TEST_CASE("enumerators go to and from their names") {
  CHECK(C::parse<C::Rule>("lion") == C::Rule::lion);
  CHECK(std::string(to_string(C::Master::cast_on_gather)) == "cast_on_gather");
  check_throws([] { static_cast<void>(C::parse<C::Precision>("fp8")); }, {"must be bf16, f16 or f32, not 'fp8'"});
}

TEST_CASE("a policy of the caller's own replaces the Config's, and one with unnamed state is not saved") {
  struct Doubling {
    float value = 2;
    [[nodiscard]] float scale() const { return value; }
    void update(const zc::ScaleFeedback&) { value *= 2; }
  };
  const checkpoint_test::Scratch scratch;
  Net net;
  zc::AnyOptimizer opt(net, with_two_groups(), Doubling{});
  take_step(opt);
  CHECK(opt.policy<Doubling>().value == 4);
  check_throws([&] { static_cast<void>(opt.policy<zc::DynamicScale>()); }, {"no policy", "DynamicScale"});
  check_throws([&] { zc::save(opt, scratch / "a"); }, {"Doubling has state that a checkpoint would lose"});
  check_throws([&] { zc::AnyOptimizer(net, with_two_groups(), Doubling{}, zc::NoScale{}); }, {"two policies"});
}

}  // namespace
}  // namespace runtime_test
