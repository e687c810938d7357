// Each way of using a module trains it as torch::optim::AdamW does, at every stage.
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include <set>
#include <vector>

#include "net.hpp"

namespace {

struct Scenario {
  std::function<Tensor(Net&, const Batch&)> loss = &Net::text_loss;
  std::function<void(Net&)> prepare{};
  int passes = 1;
  bool defer_update = false;
  bool sleeps = false;  ///< After each step.
};

constexpr int steps = 4;

struct Expected {
  std::shared_ptr<Net> net;
  std::vector<double> norms{};
  std::vector<std::set<const void*>> without_gradient{};
};

/// One process takes the mean of all ranks' losses.
Expected train_with_libtorch(const Scenario& scenario, int ranks) {
  Expected expected{make_net(scenario.prepare)};
  std::vector<Tensor> all;
  std::vector<torch::optim::OptimizerParamGroup> groups;
  for (const auto& named : expected.net->named_parameters()) {
    if (!named->requires_grad() || std::ranges::any_of(all, [&](const Tensor& t) { return t.is_same(*named); }))
      continue;
    all.push_back(*named);
    const auto& hyper = settings.groups[static_cast<std::size_t>(group_of(named.key(), *named))];
    groups.emplace_back(std::vector{*named},
                        std::make_unique<torch::optim::AdamWOptions>(
                            torch::optim::AdamWOptions(hyper.lr).eps(hyper.eps).weight_decay(hyper.weight_decay)));
  }
  torch::optim::AdamW optimizer(groups);
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    for (int rank = 0; rank < ranks; ++rank) {
      for (int pass = 0; pass < scenario.passes; ++pass) {
        (scenario.loss(*expected.net, {step, rank, pass}) / ranks).backward();
      }
    }
    auto& absent = expected.without_gradient.emplace_back();
    for (const Tensor& tensor : all) {
      if (tensor.grad().defined()) {
        tensor.mutable_grad() = tensor.grad().to_dense();
      } else {
        absent.insert(tensor.unsafeGetTensorImpl());
      }
    }
    expected.norms.push_back(nn::utils::clip_grad_norm_(all, *settings.max_grad_norm));
    optimizer.step();
  }
  return expected;
}

void compare(const Scenario& scenario, const Expected& expected, const zc::ThreadComm& comm, int stage) {
  const auto parameters = expected.net->named_parameters();
  Rank rank(comm, {.stage = stage, .defer_update = scenario.defer_update}, make_net(scenario.prepare),
            {.group = group_of, .unit_elements = 200});
  for (int step = 0; step < steps; ++step) {
    for (int pass = 0; pass < scenario.passes; ++pass) {
      rank.model.backward(scenario.loss(*rank.net, {step, comm.rank(), pass}));
    }
    for (const Tensor& tensor : rank.net->parameters()) CHECK_FALSE(tensor.grad().defined());
    const zc::StepResult result = rank.optimizer->step();
    if (scenario.sleeps) {
      rank.optimizer->sleep({.keep_weights = step % 2 == 0});
      rank.optimizer->wake();
    }
    std::set<const void*> absent;
    for (const zc::ParamId param : result.without_gradient()) {
      absent.insert(parameters[rank.optimizer->manifest().name(param)].unsafeGetTensorImpl());
    }
    CHECK(result.applied());
    CHECK(result.grad_norm() == doctest::Approx(expected.norms[static_cast<std::size_t>(step)]).epsilon(1e-5));
    CHECK((absent == expected.without_gradient[static_cast<std::size_t>(step)]));
  }
  for (const auto& named : parameters) CHECK_MESSAGE(distance(rank.master(named.key()), *named) < 1e-5, named.key());
}

void check_trains_as_libtorch(const Scenario& scenario) {
  const Expected expected = train_with_libtorch(scenario, 2);
  at_each_stage([&](const zc::ThreadComm& comm, int stage) { compare(scenario, expected, comm, stage); });
  zc::run_on_threads(1, [&](zc::ThreadComm comm) { compare(scenario, train_with_libtorch(scenario, 1), comm, 3); });
}

void freeze_all_but_adapters(Net& net) {
  for (const auto& named : net.named_parameters()) named->set_requires_grad(named.key().ends_with("adapter"));
}

/// The frozen body runs without a graph, by mistake, so that only the last adapter learns.
Tensor loss_through_last_adapter(Net& net, const Batch& batch) {
  return net.loss(net.second->forward(net.first->forward(net.embedded(batch)).detach()), batch);
}

Tensor loss_with_images_from_step_two(Net& net, const Batch& batch) {
  if (batch.step < 2) return net.text_loss(batch);
  return net.loss(net.first->forward(net.embedded(batch) + net.seen(batch.images())), batch);
}

}  // namespace

TEST_CASE("a module with tied weights, unused parameters and groups by name trains") { check_trains_as_libtorch({}); }

TEST_CASE("passes accumulate") { check_trains_as_libtorch({.passes = 3}); }

TEST_CASE("a module trains alike when its update is deferred, and when its optimizer sleeps between steps") {
  check_trains_as_libtorch({.loss = loss_with_images_from_step_two, .passes = 2, .defer_update = true});
  check_trains_as_libtorch({.defer_update = true, .sleeps = true});
}

TEST_CASE("a tower that gets no images is left alone, and trains once it gets some") {
  check_trains_as_libtorch({loss_with_images_from_step_two});
  at_each_stage([](const zc::ThreadComm& comm, int stage) {
    Rank rank(comm, {stage});
    const zc::StepResult result = rank.train(0);
    CHECK(result.grad_norm() > *settings.max_grad_norm);
    CHECK(std::ranges::count(result.without_gradient(), rank.id("tower.weight")) == 1);
    CHECK(distance(rank.master("tower.weight"), make_net()->tower->weight) == 0);
    CHECK(rank.optimizer->step_count(rank.id("tower.weight")) == 0);
  });
}

TEST_CASE("adapters train on a frozen base, whose weights are read after a block's last gradient") {
  check_trains_as_libtorch({.prepare = freeze_all_but_adapters});
}

TEST_CASE("adapters that get no gradient are listed, or refused by name in strict mode") {
  check_trains_as_libtorch({loss_through_last_adapter, freeze_all_but_adapters});
  at_each_stage([](const zc::ThreadComm& comm, int stage) {
    Rank rank(comm, {stage, Format::f32, zc::MissingGradient::error}, make_net(freeze_all_but_adapters));
    rank.model.backward(loss_through_last_adapter(*rank.net, {}));
    check_refusal("no rank gave a gradient to 'first.adapter'.", [&] { rank.optimizer->step(); });
    CHECK(rank.train(0).applied());
  });
}

TEST_CASE("a frozen base costs two bytes for each parameter, sharded at stage 3") {
  constexpr std::int64_t side = 512;
  at_each_stage([&](const zc::ThreadComm& comm, int stage) {
    const auto bytes = [&](bool with_base) {
      const auto net = make_net([&](Net& own) {
        if (with_base) own.block<nn::LinearImpl>("base", nn::LinearOptions(side, side).bias(false));
        freeze_all_but_adapters(own);
      });
      return Rank(comm, {stage, Format::bf16}, net).optimizer->memory().state_bytes();
    };
    const std::int64_t without = bytes(false);
    CHECK(bytes(true) - without == 2 * side * side / (stage == 3 ? 2 : 1));
  });
}

TEST_CASE("a block may be called twice, in a row or with another between") {
  check_trains_as_libtorch({[](Net& net, const Batch& batch) {
    const Tensor x = net.first->forward(net.first->forward(net.embedded(batch)));
    return net.loss(net.first->forward(net.second->forward(x)), batch);
  }});
}

TEST_CASE("blocks may run side by side, and one inside another") {
  check_trains_as_libtorch({[](Net& net, const Batch& batch) {
    const Tensor x = net.embedded(batch);
    const Tensor left = net.first->forward(x);
    const auto [right, extra] = net.mix->with_weights([&] {
      const Tensor inner = net.second->forward(torch::linear(x, net.mix->weight));
      return std::pair(torch::linear(inner, net.mix->weight), std::vector{inner.square().mean()});
    });
    return net.loss(left * right, batch) + extra[0];
  }});
}

TEST_CASE("blocks may be recomputed in the backward pass") {
  check_trains_as_libtorch({[](Net& net, const Batch& batch) {
    const Recompute::Callable both = [&](const Tensor& x) { return net.second->forward(net.first->forward(x)); };
    const Tensor x = net.mix->with_weights(
        [&] { return Recompute::apply(torch::linear(net.embedded(batch), net.mix->weight), both); });
    return net.loss(Recompute::apply(x, both), batch);
  }});
}

TEST_CASE("a block's result may be a view that is then changed in place") {
  check_trains_as_libtorch({[](Net& net, const Batch& batch) {
    const Tensor rows = net.embedded(batch).flatten(0, 1);
    const Tensor x = net.mix->with_weights([&] { return rows.mm(net.mix->weight).view({2, -1, width}); });
    return net.loss(x.relu_(), batch);
  }});
}

TEST_CASE("ranks may use different blocks") {
  check_trains_as_libtorch({[](Net& net, const Batch& batch) {
    return net.loss((batch.rank == 0 ? net.first : net.second)->forward(net.embedded(batch)), batch);
  }});
}

TEST_CASE("blocks work in a Sequential, and may share a weight") {
  check_trains_as_libtorch({[](Net& net, const Batch& batch) {
                              nn::Sequential sequence(net.first, net.mix, net.second);
                              return net.loss(sequence->forward(net.embedded(batch)), batch);
                            },
                            [](Net& net) {
                              net.second->replace_module("up", net.first->up);
                              net.second->up = net.first->up;
                            }});
}

TEST_CASE("sparse gradients and channels-last weights train as dense ones") {
  check_trains_as_libtorch({[](Net& net, const Batch& batch) {
                              const Tensor images = batch.images().contiguous(at::MemoryFormat::ChannelsLast);
                              return (net.embedded(batch) + net.seen(images)).square().mean();
                            },
                            [](Net& net) {
                              net.embed->options.sparse(true);
                              net.tower->weight.set_data(net.tower->weight.contiguous(at::MemoryFormat::ChannelsLast));
                            }});
}

TEST_CASE("evaluating without gradients, between the passes or on one rank, changes nothing") {
  check_trains_as_libtorch({.loss =
                                [](Net& net, const Batch& batch) {
                                  Tensor loss = net.text_loss(batch);
                                  const torch::NoGradGuard no_grad;
                                  if (batch.rank == 0) CHECK(distance(net.text_loss(batch), loss) < 1e-6);
                                  return loss;
                                },
                            .passes = 2});
}

TEST_CASE("16-bit training follows fp32, with the layer norms kept in fp32") {
  const Expected expected = train_with_libtorch({}, 2);
  for (const Format format : {Format::bf16, Format::f16}) {
    at_each_stage([&](const zc::ThreadComm& comm, int stage) {
      Rank rank(comm, {stage, format}, make_net(),
                {group_of, [](const std::string& name, const Tensor&) { return name.find(".norm.") != name.npos; }});
      CHECK(rank.net->first->up->weight.scalar_type() == (format == Format::f16 ? torch::kHalf : torch::kBFloat16));
      CHECK(rank.net->first->norm->weight.scalar_type() == torch::kFloat);
      for (int step = 0; step < steps;) {
        const zc::StepResult result = rank.train(step);
        if (result.outcome() == zc::StepOutcome::overflowed && format == Format::f16) continue;
        CHECK((result.loss_scale() > 1000) == (format == Format::f16));
        CHECK(result.grad_norm() == doctest::Approx(expected.norms[static_cast<std::size_t>(step++)]).epsilon(0.01));
      }
      CHECK(distance(rank.master("first.up.weight"), expected.net->first->up->weight) < 5e-3);
    });
  }
}

#if defined(TORCH_TEST_MUON)
TEST_CASE("Muon takes a convolution as the matrix that TorchOptions declares, and refuses it without") {
  const zc::Config config{.precision = Format::f32,
                          .stage = 3,
                          .options = {.groups = {{.lr = 0.1, .weight_decay = 0, .rule = zc::Config::Rule::muon}, {}},
                                      .fp32_matrices = true}};
  zc::TorchOptions options{.group = [](const std::string& name, const Tensor&) { return name != "tower.weight"; }};
  check_refusal("'tower.weight'", [&] {
    const auto net = make_net();
    zc::TorchModel model(*net, options);
    const zc::AnyOptimizer optimizer(model, config);
  });
  options.matrices = [](const std::string&, const Tensor& tensor) {
    return tensor.dim() == 4 ? std::vector<zc::MatrixShape>{{width, 12}} : std::vector<zc::MatrixShape>{};
  };
  const auto loss = [](Net& net) { return net.seen(Batch{}.images()).sin().sum(); };
  const auto plain = make_net();
  loss(*plain).backward();
  Tensor x = plain->tower->weight.grad().view({width, 12}).to(torch::kDouble);
  x = x / x.norm();
  for (int step = 0; step < 5; ++step) {
    const Tensor gram = x.mm(x.t());
    x = 3.4445 * x + (2.0315 * gram.mm(gram) - 4.775 * gram).mm(x);
  }
  zc::run_on_threads(2, [&](const zc::ThreadComm& comm) {
    const auto net = make_net();
    zc::TorchModel model(*net, options);
    zc::AnyOptimizer optimizer(model, config, comm);
    model.backward(loss(*net));
    REQUIRE(optimizer.step().applied());
    const Tensor ours = torch::tensor(optimizer.read(optimizer.manifest().find("tower.weight").value()));
    CHECK(distance(ours, plain->tower->weight.view({width, 12}) - 0.1 * x) < 1e-5);
  });
}
#endif
