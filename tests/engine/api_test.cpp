#include <array>
#include <future>
#include <optional>
#include <type_traits>

#include "engine/net.hpp"

namespace harness {
namespace {

template <class Handle>
constexpr bool only_moves = std::is_nothrow_move_constructible_v<Handle>&& std::is_nothrow_move_assignable_v<Handle> &&
                            !std::is_copy_constructible_v<Handle>;
static_assert(only_moves<zc::Weights> && only_moves<zc::Pass> && only_moves<zc::Gradients> &&
              only_moves<zc::PreparedStep> && only_moves<zc::ShardedOptimizer<Net>>);

template <class... Errors>
constexpr bool are_errors = (std::derived_from<Errors, zc::Error> && ...);
static_assert(std::derived_from<zc::Error, std::runtime_error> &&
              are_errors<zc::UsageError, zc::OutOfMemory, zc::CommError, zc::TrainingStalled, zc::CheckpointError>);

static_assert(std::regular<zc::ParamId> && std::totally_ordered<zc::UnitId> && !std::same_as<zc::ParamId, zc::UnitId>);

void give_gain(zc::OptimizerBase& opt, const Net& net, std::array<float, 2> gradient) {
  auto pass = opt.begin_pass();
  auto g = pass.open(net.block);
  g.add(net.gain, gradient);
  g.commit();
  pass.finish();
}

TEST_CASE("a loop in f16 at stage 3 reads as the manual has it") {
  zc::run_on_threads(2, [](zc::ThreadComm comm) {
    Net net;
    zc::ShardedOptimizer<Net, ThreadedF16> opt(
        net, {.groups = {{.lr = 0.25, .weight_decay = 0}, {.lr = 3e-4}}, .max_grad_norm = 1.0},
        zc::DynamicScale({.initial = 1024}), comm, zc::ZeroStage(3));
    auto pass = opt.begin_pass();
    {
      auto w = opt.gather(net.block);
      auto g = pass.open(net.block);
      std::ranges::transform(w.view<zc::f16>(net.bias), g.view<zc::f16>(net.bias).begin(),
                             [&](zc::f16 weight) { return zc::f16(3 * float(weight) * opt.loss_scale()); });
      g.commit();
    }
    pass.finish();

    const zc::StepResult result = opt.step();
    CHECK(zc::detail::text(result) ==
          "applied: grad norm 6, loss scale 1024; without gradient: 'wte.weight', 'h.0.gain'");
    CHECK(float(opt.gather(net.block).view<zc::f16>(net.bias)[3]) == 0.75F);
    CHECK(opt.policy<zc::DynamicScale>().scale() == 1024);
    CHECK(opt.rank() == comm.rank());
    CHECK(opt.ranks() == 2);
  });
}

TEST_CASE("one call adds gradients of both types, sums a parameter that it names twice, or adds none") {
  Net net;
  zc::ShardedOptimizer<Net> opt(net);
  const std::vector<zc::bf16> ones(4, zc::bf16(1.0F));
  const std::array<float, 2> gain{3, 0};
  auto pass = opt.begin_pass();
  auto g = pass.open(net.block);
  check_throws([&] { g.add({{net.bias, ones}, {net.gain, ones}}); }, {"'h.0.gain'"});
  check_throws([&] { g.add({{net.gain, gain}, {net.bias, std::span(ones).first(3)}}); }, {"4 elements", "given 3"});
  check_throws([&] { g.add({{net.gain, gain}, {net.wte, ones}}); }, {"'wte.weight'"});
  g.add(std::vector<zc::ParamGradient>{});
  g.add({{net.bias, ones}, {net.gain, gain}, {net.bias, ones}});
  g.commit();
  pass.finish();
  CHECK(opt.step().grad_norm() == 5);
}

TEST_CASE("with no policies and no options, it is bf16 AdamW on one rank, and still skips what is not finite") {
  Net net;
  zc::ShardedOptimizer<Net> opt(net);
  CHECK(opt.loss_scale() == 1);
  CHECK(opt.gather(net.embed).view<zc::bf16>(net.wte).size() == 64 * 8);
  // Sizes are rounded up to 128. Each element has a weight, a sum and two moments; a bf16 one has half a master too.
  CHECK(opt.memory().state_bytes() == (512 + 128) * (2 + 4 + 8 + 2) + 128 * (4 + 4 + 8));

  for (int step = 0; step < 9; ++step) {
    give_gain(opt, net, {1, not_a_number});
    CHECK(opt.step().non_finite() == std::vector{net.gain});
  }
  give_gain(opt, net, {1, not_a_number});
  check_throws<zc::TrainingStalled>([&] { opt.step(); }, {"'h.0.gain'"});

  give_gain(opt, net, {3, -4});
  CHECK(opt.step().grad_norm() == 5);
  CHECK(master_difference(opt.read(net.gain), {1 - 1e-5F - 1e-3F, 1 - 1e-5F + 1e-3F}, 1e-7) == "");
}

TEST_CASE("a view or a gradient of the wrong type is refused, with both types") {
  Net net;
  zc::ShardedOptimizer<Net> opt(net);
  const auto w = opt.gather(net.block);
  check_throws([&] { static_cast<void>(w.view<zc::f16>(net.bias)); }, {"'h.0.bias'", "type bf16", "as f16"});
  check_throws([&] { static_cast<void>(w.view<zc::bf16>(net.gain)); }, {"'h.0.gain'", "keep_fp32"});
  check_throws([&] { static_cast<void>(w.view<float>(zc::ParamId())); }, {"unknown parameter"});
  auto pass = opt.begin_pass();
  auto g = pass.open(net.block);
  check_throws([&] { static_cast<void>(g.view<float>(net.bias)); }, {"'h.0.bias'", "as float"});
  check_throws([&] { g.add(net.bias, Values(4)); }, {"'h.0.bias'", "as float"});
}

TEST_CASE("a group's reference stays valid, and a change through it acts on the next step") {
  Net net;
  zc::ShardedOptimizer<Net> opt(net, {.groups = {{.weight_decay = 0}, {}}});
  zc::AdamW::Hyper& group = opt.group(0);
  opt.step();
  group.lr = 0.5;
  give_gain(opt, net, {1, -1});
  opt.step();
  CHECK(master_difference(opt.read(net.gain), {0.5, 1.5}, 1e-6) == "");
  CHECK(opt.group_count() == 2);
}

TEST_CASE("a handle that is moved ends once, and one that is assigned to ends what it held") {
  Net net;
  zc::ShardedOptimizer<Net> opt(net);
  zc::Weights first = opt.gather(net.embed);
  zc::Weights second = std::move(first);
  check_throws([&] { static_cast<void>(first.view<zc::bf16>(net.wte)); }, {"moved from"});  // NOLINT(*-use-after-move)
  second = opt.gather(net.block);
  CHECK(second.view<float>(net.gain)[0] == 1);
  second.release();

  zc::Pass begun = opt.begin_pass();
  zc::Pass pass = std::move(begun);
  zc::Gradients opened = pass.open(net.block);
  opened.view<float>(net.gain)[1] = 2;
  zc::Gradients gradients = std::move(opened);
  gradients.commit();
  gradients = pass.open(net.embed);
  pass.finish();
  gradients.commit();
  zc::PreparedStep prepared = opt.prepare_step();
  zc::PreparedStep taken = std::move(prepared);
  CHECK(taken.grad_norm() == 2);
  CHECK(taken.apply().applied());

  pass = opt.begin_pass();
  gradients = pass.open(net.block);
  gradients = pass.open(net.embed);
  gradients.commit();
  pass.finish();
  CHECK(opt.step().outcome() == zc::StepOutcome::discarded);
}

TEST_CASE("handles and results outlive an optimizer that is moved or destroyed") {
  Net net;
  std::optional<zc::ShardedOptimizer<Net>> opt(std::in_place, net);
  const zc::StepResult result = opt->step();
  const zc::Weights weights = opt->gather(net.block);
  zc::Pass pass = opt->begin_pass();
  const zc::Gradients gradients = pass.open(net.block);
  {
    const zc::ShardedOptimizer<Net> moved = std::move(*opt);
    CHECK(moved.manifest().find("lm_head.weight") == net.wte);
    check_throws([&] { opt->barrier(); }, {"moved from"});
  }
  opt.reset();
  CHECK(weights.view<float>(net.gain)[1] == 1);
  CHECK(zc::detail::text(result).ends_with("'h.0.gain'"));
}

TEST_CASE("calls may come from any thread, one at a time") {
  zc::run_on_threads(2, [](zc::ThreadComm comm) {
    const auto elsewhere = [](auto call) { return std::async(std::launch::async, call).get(); };
    Net net;
    zc::ShardedOptimizer<Net, ThreadedF16> opt(net, {}, comm, zc::ZeroStage(3), zc::DynamicScale({.initial = 1}));
    zc::Weights weights = elsewhere([&] { return opt.gather(net.block); });
    elsewhere([&] { give_gain(opt, net, {3, 4}); });
    weights.release();
    CHECK(elsewhere([&] { return opt.step(); }).grad_norm() == 5);
  });
}

TEST_CASE("two optimizers on one communicator keep their messages apart") {
  zc::run_on_threads(2, [](zc::ThreadComm comm) {
    Net net;
    const zc::DynamicScale unscaled({.initial = 1});
    zc::ShardedOptimizer<Net, ThreadedF16> generator(net, {}, comm, zc::ZeroStage(2), unscaled);
    zc::ShardedOptimizer<Net, ThreadedF16> critic(net, {}, comm, zc::ZeroStage(3), unscaled);
    give_gain(generator, net, {3, 4});
    give_gain(critic, net, {5, 12});
    CHECK(critic.step().grad_norm() == 13);
    CHECK(generator.step().grad_norm() == 5);
  });
}

}  // namespace
}  // namespace harness
