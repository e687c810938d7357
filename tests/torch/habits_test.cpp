// What programs do to a module in plain LibTorch has the same effect here, or is refused on all ranks.
#include <limits>

#include "net.hpp"

namespace {

/// One weight of 1,024 ones in a block. Its loss is their sum, so AdamW's first step moves each by the rate.
struct Ones : nn::Module {
  struct Inner : nn::Module {
    Tensor weight = register_parameter("weight", torch::ones({1024}));

    [[nodiscard]] Tensor forward() const { return weight.to(torch::kFloat).sum() / 1024; }
  };
  std::shared_ptr<zc::TorchBlock<Inner>> block = register_module("block", std::make_shared<zc::TorchBlock<Inner>>());
};

using Write = std::function<void(const Tensor&)>;

Tensor master_of(const Trained<Ones>& ones) { return torch::tensor(ones.optimizer->read(zc::ParamId(0))); }

void write_to(Trained<Ones>& ones, const Write& write) {
  ones.net->block->with_weights([&] { write(ones.net->block->weight); });
}

/// Where AdamW's first step takes a weight whose gradient is 1 / 1024.
Tensor stepped_from(double weight) {
  const auto& hyper = settings.groups[0];
  return torch::tensor(weight * (1 - hyper.lr * hyper.weight_decay) - hyper.lr / (1 + 1024 * hyper.eps));
}

struct Normed : nn::Module {
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(nn::BatchNormOptions(1).momentum(1)));
  Tensor mask = register_buffer("mask", torch::zeros({3}, torch::kBool));
  Tensor position = register_buffer("position", torch::zeros({}, torch::kLong));
};

}  // namespace

TEST_CASE("all ranks start from rank 0's weights and buffers, but for buffers that are each rank's own") {
  at_each_stage([](const zc::ThreadComm& comm, int stage) {
    const auto ones = std::make_shared<Ones>();
    ones->block->weight.detach().fill_(comm.rank() == 0 ? 1 : 7);
    const Tensor shared = ones->register_buffer("shared", torch::full({5}, comm.rank() + 2));
    const Tensor own = ones->register_buffer("own", torch::full({5}, comm.rank()));
    const Trained<Ones> trained(comm, {stage}, ones,
                                {.per_rank = [](const std::string& name, const Tensor&) { return name == "own"; }});
    CHECK(distance(master_of(trained), torch::tensor(1)) == 0);
    CHECK(distance(shared, torch::tensor(2)) == 0);
    CHECK(distance(own, torch::tensor(comm.rank())) == 0);
  });
}

TEST_CASE("a write to a weight takes effect by whichever route, before or after the backward pass") {
  const std::vector<Write> routes{
      [](const Tensor& weight) { weight.data().clamp_(-0.5, 0.5); },
      [](const Tensor& weight) {
        weight.detach().view({2, -1}).mul_(0.5);
      },
      [](const Tensor& weight) {
        const c10::InferenceMode inference;
        weight.fill_(0.5);
      },
      [](const Tensor& weight) { at::from_blob(weight.data_ptr(), weight.sizes(), weight.dtype()).fill_(0.5); }};
  at_each_stage([&](const zc::ThreadComm& comm, int stage) {
    for (const Format format : {Format::f32, Format::bf16, Format::f16}) {
      for (std::size_t trial = 0; trial < 2 * routes.size(); ++trial) {
        Trained<Ones> ones(comm, {stage, format});
        if (trial % 2 == 0) write_to(ones, routes[trial / 2]);
        const Tensor loss = ones.net->block->forward();
        CHECK(loss.item<double>() == (trial % 2 == 0 ? 0.5 : 1));
        ones.model.backward(loss);
        if (trial % 2 == 1) write_to(ones, routes[trial / 2]);
        CHECK(ones.optimizer->step().applied());
        CHECK(distance(master_of(ones), stepped_from(0.5)) < 1e-6);
        CHECK(distance(ones.net->block->forward(), stepped_from(0.5)) < 2e-3);
      }
    }
  });
}

TEST_CASE("a write leaves the other elements' masters alone, and a pointer to a resident weight stays good") {
  zc::run_on_threads(2, [](zc::ThreadComm comm) {
    Trained<Ones> ones(comm, {2, Format::bf16});
    auto* const weights = ones.net->block->weight.data_ptr<at::BFloat16>();
    ones.model.backward(ones.net->block->forward());
    ones.optimizer->step();
    CHECK(weights[1000] == at::BFloat16(stepped_from(1).item<float>()));
    weights[1000] = 3;
    const Tensor master = master_of(ones);
    CHECK(master[1000].item<float>() == 3);
    CHECK(distance(master.narrow(0, 0, 1000), stepped_from(1)) < 1e-6);
  });
}

TEST_CASE("a weight is copied only when it is asked for a pointer to write through, and never with that turned off") {
  zc::run_on_threads(1, [](zc::ThreadComm comm) {
    for (const bool copy_on_write : {true, false}) {
      Rank rank(comm, {2, Format::bf16}, make_net(), {.copy_on_write = copy_on_write});
      rank.train(0);
      const Tensor weight = rank.net->first->up->weight;
      const zc::ParamId param = rank.id("first.up.weight");
      const void* own = rank.optimizer->gather(rank.optimizer->manifest().unit(param)).view<zc::bf16>(param).data();
      CHECK(weight.const_data_ptr() == own);
      CHECK((weight.data_ptr() != own) == copy_on_write);
    }
  });
}

TEST_CASE("a write that the ranks disagree on, that is not finite or that cannot reach the weight is refused on all") {
  at_each_stage([](const zc::ThreadComm& comm, int stage) {
    const auto module = std::make_shared<Ones>();
    const Tensor early_view = module->block->weight.data();
    Trained<Ones> ones(comm, {stage, Format::bf16}, module);
    const auto check_refused = [&](const std::string& words, const Write& write) {
      ones.model.backward(ones.net->block->forward());
      write_to(ones, [&](const Tensor& weight) {
        if (comm.rank() == 1 || words.ends_with("is nan")) write(weight);
      });
      check_refusal(words, [&] { ones.optimizer->step(); });
      CHECK(ones.net->block->forward().item<double>() == 1);
      CHECK(distance(master_of(ones), torch::tensor(1)) == 0);
    };
    check_refused("write in place to 'block.weight' hash", [](const Tensor& weight) { weight.data().zero_(); });
    check_refused("'block.weight' is nan",
                  [](const Tensor& weight) { weight.data().fill_(std::numeric_limits<float>::quiet_NaN()); });
    check_refused("'block.weight' was given other memory",
                  [](const Tensor& weight) { weight.set_data(weight.data() * 2); });
    check_refused("'block.weight' was written through a view", [&](const Tensor&) { early_view.zero_(); });
    check_refused("'block.weight' had zero_grad()", [&](const Tensor&) { ones.net->zero_grad(); });
  });
}

TEST_CASE("loss.backward() is a pass, and scale() gives it the loss scale") {
  at_each_stage([](const zc::ThreadComm& comm, int stage) {
    for (const Format format : {Format::f32, Format::f16}) {
      Trained<Ones> ones(comm, {stage, format});
      for (int pass = 0; pass < 2; ++pass) {
        const Tensor loss = ones.net->block->forward() / 2;
        (format == Format::f16 ? ones.model.scale(loss) : loss).backward();
      }
      CHECK(ones.optimizer->step().grad_norm() == doctest::Approx(1.0 / 32));
      CHECK(distance(master_of(ones), stepped_from(1)) < 1e-6);
    }
  });
}

TEST_CASE("a prepared step gives each parameter's norm, and takes a factor that all ranks agree on") {
  at_each_stage([](const zc::ThreadComm& comm, int stage) {
    Trained<Ones> ones(comm, {stage});
    (8 * ones.net->block->forward()).backward();
    zc::PreparedStep step = ones.optimizer->prepare_step({.parameter_norms = true});
    CHECK(step.preview().grad_norm(zc::ParamId(0)) == doctest::Approx(0.25));
    step.scale(1.0 / 8);
    CHECK(step.apply().grad_norm() == doctest::Approx(0.25));
    CHECK(distance(master_of(ones), stepped_from(1)) < 1e-6);

    ones.net->block->forward().backward();
    step = ones.optimizer->prepare_step();
    step.scale(1 + comm.rank());
    CHECK_THROWS_AS(step.apply(), zc::UsageError);
  });
}

TEST_CASE("zero_grad() is harmless while no gradient is pending, and a gradient set by hand is refused") {
  at_each_stage([](const zc::ThreadComm& comm, int stage) {
    Trained<Ones> ones(comm, {stage});
    ones.net->block->weight.mutable_grad() = torch::ones({1024});
    check_refusal("'block.weight' was given a gradient outside a backward pass", [&] { ones.optimizer->step(); });
    ones.model.backward(5 * ones.net->block->forward());
    ones.net->zero_grad();
    ones.optimizer->discard_gradients();
    ones.net->zero_grad();
    ones.model.backward(ones.net->block->forward());
    ones.optimizer->step();
    CHECK(distance(master_of(ones), stepped_from(1)) < 1e-6);
  });
}

TEST_CASE("a loss that comes through another model trains only its own") {
  at_each_stage([](const zc::ThreadComm& comm, int stage) {
    Trained<Ones> generator(comm, {stage}), critic(comm, {stage});
    const auto joint = [&] { return generator.net->block->forward() * critic.net->block->forward(); };
    generator.model.backward(joint());
    generator.optimizer->step();
    CHECK(distance(master_of(generator), stepped_from(1)) < 1e-6);
    critic.model.backward(critic.net->block->forward());
    critic.optimizer->step();
    CHECK(distance(master_of(critic), stepped_from(1)) < 1e-6);

    generator.model.backward(joint());
    generator.optimizer->step();
    check_refusal("'block.weight' got a gradient only in another TorchModel's backward()",
                  [&] { critic.optimizer->step(); });

    const Tensor failing = generator.net->block->forward();
    failing.register_hook([](const Tensor&) { throw std::domain_error("halfway"); });
    check_refusal<std::domain_error>("halfway",
                                     [&] { generator.model.backward(failing * critic.net->block->forward()); });
    CHECK(critic.optimizer->discard_gradients().outcome() == zc::StepOutcome::discarded);
  });
}

TEST_CASE("exported weights carry the buffers, and a file without them still imports") {
  const Folder with, without;
  at_each_stage([&](const zc::ThreadComm& comm, int stage) {
    const zc::TorchOptions options{
        .per_rank = [](const std::string& name, const Tensor&) { return name == "position"; }};
    const Tensor inputs = torch::tensor({4.0F, 4.0F, 6.0F, 6.0F}).view({4, 1});
    Trained<Normed> source(comm, {stage}, std::make_shared<Normed>(), options);
    source.model.backward(source.net->norm(inputs).mean());
    source.optimizer->step();
    source.net->mask[1] = true;
    source.net->position += 9;
    zc::export_weights(*source.optimizer, with.path);
    zc::export_weights(*source.optimizer, without.path, {.buffers = false});

    Trained<Normed> copy(comm, {stage}, std::make_shared<Normed>(), options);
    copy.net->eval();
    const double bias = source.net->norm->bias.item<double>();
    zc::import_weights(*copy.optimizer, without.path);
    CHECK(copy.net->norm(inputs).mean().item<double>() == doctest::Approx(5 + bias).epsilon(0.01));
    zc::import_weights(*copy.optimizer, with.path);
    CHECK(copy.net->norm(inputs).mean().item<double>() == doctest::Approx(bias));
    CHECK(copy.net->norm->num_batches_tracked.item<int>() == 1);
    CHECK(distance(copy.net->mask, torch::tensor({0, 1, 0})) == 0);
    CHECK(copy.net->position.item<int>() == 0);
  });
}

TEST_CASE("a checkpoint carries the buffers") {
  const Folder folder;
  at_each_stage([&](const zc::ThreadComm& comm, int stage) {
    Trained<Normed> source(comm, {stage});
    source.model.backward(source.net->norm(torch::tensor({4.0F, 4.0F, 6.0F, 6.0F}).view({4, 1})).mean());
    source.optimizer->step();
    source.net->mask[1] = true;
    zc::save(*source.optimizer, folder.path);

    Trained<Normed> copy(comm, {stage});
    zc::load(*copy.optimizer, folder.path, {.buffers = false});
    CHECK(copy.net->norm->num_batches_tracked.item<int>() == 0);
    CHECK(zc::load(*copy.optimizer, folder.path).unrestored_policies().empty());
    CHECK(copy.net->norm->num_batches_tracked.item<int>() == 1);
    CHECK(distance(copy.net->norm->running_mean, source.net->norm->running_mean) == 0);
    CHECK(distance(copy.net->mask, torch::tensor({0, 1, 0})) == 0);
  });
}

TEST_CASE("in 16 bits a batch norm just works, and a float buffer that breaks a layer is named") {
  at_each_stage([](const zc::ThreadComm& comm, int stage) {
    Tensor table;
    Rank rank(comm, {stage, Format::bf16}, make_net([&](Net& net) {
                table = net.register_buffer("table", torch::ones({5, width}));
              }));
    Net& net = *rank.net;
    check_refusal("the buffer 'table'", [&] { net.mix->forward(net.embedded({}) + table.narrow(0, 0, 1)); });
    rank.model.backward(net.loss(net.mix->forward(net.statistics(net.embedded({})) + table.to(torch::kBFloat16)), {}));
    CHECK(rank.optimizer->step().applied());
    CHECK(net.statistics->running_mean.scalar_type() == torch::kFloat);
  });
}

TEST_CASE("a module that is restored, or whose optimizer ends, under InferenceMode can be trained afterwards") {
  at_each_stage([](const zc::ThreadComm& comm, int stage) {
    const Tensor expected = make_net()->text_loss({});
    for (const bool restoring : {true, stage == 3}) {
      Rank rank(comm, {stage});
      {
        const c10::InferenceMode inference;
        restoring ? rank.model.restore_module() : rank.optimizer.reset();
        CHECK(distance(rank.net->text_loss({}), expected) < 1e-6);
      }
      rank.net->text_loss({}).backward();
      CHECK(rank.net->first->up->weight.grad().defined());
      rank.net->first->up->weight.detach().mul_(2);
    }
  });
}
