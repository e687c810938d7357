// When a module has its weights, and what becomes of it after a failure, a checkpoint or the optimizer's end.
#include <limits>
#include <stdexcept>

#include "net.hpp"

namespace {

bool is_gathered(const Tensor& weight) {
  try {
    return weight.const_data_ptr() != nullptr;
  } catch (const c10::Error&) {
    return false;
  }
}

Tensor loss_with_statistics(Net& net, const Batch& batch) {
  return net.loss(net.first->forward(net.statistics(net.embedded(batch))), batch);
}

}  // namespace

TEST_CASE("at stage 3 a block has its weights only while it computes, and touching them otherwise throws") {
  zc::run_on_threads(2, [](zc::ThreadComm comm) {
    Rank rank(comm, {3});
    Net& net = *rank.net;
    check_refusal<c10::Error>("parameter 'first.up.weight' is not gathered", [&] { net.first->up->weight.sum(); });
    check_refusal<c10::Error>("is not gathered", [&] { net.first->Layer::forward(net.embedded({})); });

    const Tensor x = net.embedded({});
    bool reached = false;
    x.register_hook([&](const Tensor&) {
      reached = true;
      CHECK_FALSE(is_gathered(net.second->up->weight));
    });
    const Tensor loss = net.loss(net.second->forward(net.first->forward(x)), {});
    CHECK_FALSE(is_gathered(net.first->up->weight));
    rank.model.backward(loss);
    CHECK(reached);
    CHECK_FALSE(is_gathered(net.first->up->weight));
  });
}

TEST_CASE("a gradient with respect to an input needs no pass, and leaves none of the weights gathered") {
  const auto saliency = [](Net& net) {
    const Tensor x = net.embedded({}).detach().requires_grad_();
    return torch::autograd::grad({net.first->forward(x).square().sum()}, {x})[0];
  };
  at_each_stage([&](const zc::ThreadComm& comm, int stage) {
    Rank rank(comm, {stage});
    CHECK(distance(saliency(*rank.net), saliency(*make_net())) < 1e-5);
    CHECK(rank.train(0).applied());
  });
}

TEST_CASE("an exception in one rank's backward pass discards the step on all, and training goes on") {
  at_each_stage([](const zc::ThreadComm& comm, int stage) {
    Rank undisturbed(comm, {stage});
    undisturbed.train(0);
    const Tensor expected = undisturbed.master("second.up.weight");

    Rank rank(comm, {stage});
    const Tensor x = rank.net->first->forward(rank.net->embedded({7}));
    if (comm.rank() == 1) x.register_hook([](const Tensor&) { throw std::domain_error("halfway"); });
    const auto backward = [&] { rank.model.backward(rank.net->loss(rank.net->second->forward(x), {7})); };
    comm.rank() == 1 ? check_refusal<std::domain_error>("halfway", backward) : backward();
    CHECK(rank.optimizer->step().outcome() == zc::StepOutcome::discarded);
    CHECK(rank.train(0).applied());
    CHECK(distance(rank.master("second.up.weight"), expected) == 0);
  });
}

TEST_CASE("the module can be used during a prepared step, and after one that is skipped, dropped or overflows") {
  at_each_stage([](const zc::ThreadComm& comm, int stage) {
    Rank rank(comm, {stage});
    const Tensor before = rank.net->text_loss({});
    rank.model.backward(before);
    {
      const zc::PreparedStep dropped = rank.optimizer->prepare_step();
      CHECK(distance(rank.net->text_loss({}), before) == 0);
    }
    rank.model.backward(rank.net->text_loss({}));
    rank.optimizer->prepare_step().skip();
    rank.model.backward(rank.net->text_loss({}) * std::numeric_limits<float>::infinity());
    CHECK(rank.optimizer->step().outcome() == zc::StepOutcome::overflowed);
    CHECK(distance(rank.net->text_loss({}), before) == 0);
  });
}

TEST_CASE("a graph may be kept for a second pass, but not past a change of weights") {
  at_each_stage([](const zc::ThreadComm& comm, int stage) {
    Rank rank(comm, {stage});
    rank.model.backward(rank.net->text_loss({}));
    const double once = rank.optimizer->prepare_step().skip().grad_norm();
    const Tensor loss = rank.net->text_loss({});
    rank.model.backward(loss, /*retain_graph=*/true);
    rank.model.backward(loss, /*retain_graph=*/true);
    CHECK(rank.optimizer->step().grad_norm() == doctest::Approx(2 * once));
    check_refusal<c10::Error>("modified by an inplace operation", [&] { rank.model.backward(loss); });
  });
}

TEST_CASE("the module sees what is written or imported, under each of a tied weight's names") {
  const Folder folder;
  const auto other = make_net({}, 2);
  at_each_stage([&](const zc::ThreadComm& comm, int stage) {
    Rank source(comm, {stage}, make_net({}, 2));
    zc::export_weights(*source.optimizer, folder.path);
    Rank rank(comm, {stage});
    check_refusal<zc::CheckpointError>("absent", [&] { zc::import_weights(*rank.optimizer, folder.path + "/absent"); });
    CHECK(distance(rank.net->text_loss({}), make_net()->text_loss({})) < 1e-6);
    zc::import_weights(*rank.optimizer, folder.path);
    CHECK(distance(rank.net->text_loss({}), other->text_loss({})) < 1e-6);
    rank.optimizer->write(rank.id("head.weight"), std::vector<float>(vocabulary * width, 5));
    CHECK(distance(rank.net->embed->weight, torch::tensor(5)) == 0);
  });
}

TEST_CASE("a checkpoint brings back each rank's buffers, and resuming equals not stopping") {
  const Folder folder;
  at_each_stage([&](const zc::ThreadComm& comm, int stage) {
    const auto train = [&](Rank& rank, int step) {
      rank.model.backward(loss_with_statistics(*rank.net, {step, comm.rank()}));
      rank.optimizer->step();
    };
    Rank whole(comm, {stage});
    train(whole, 0);
    zc::save(*whole.optimizer, folder.path, {.user_data = whole.model.save_buffers()});
    train(whole, 1);

    Rank resumed(comm, {stage}, make_net({}, 2));
    resumed.model.load_buffers(zc::load(*resumed.optimizer, folder.path).user_data());
    train(resumed, 1);
    CHECK(resumed.net->statistics->num_batches_tracked.item<int>() == 2);
    CHECK(distance(resumed.net->statistics->running_mean, whole.net->statistics->running_mean) == 0);
    CHECK(distance(resumed.master("first.up.weight"), whole.master("first.up.weight")) == 0);
  });
}

TEST_CASE("buffers that do not fit are refused, and change nothing") {
  const auto bytes_with = [](const Tensor& extra) {
    const auto net = make_net([&](Net& own) {
      own.statistics->running_mean.fill_(3);
      if (extra.defined()) own.mix->register_parameter("codes", extra, /*requires_grad=*/false);
    });
    return zc::TorchModel(*net).save_buffers();
  };
  const auto net = make_net([](Net& own) { own.mix->register_buffer("codes", torch::arange(2)); });
  zc::TorchModel model(*net);
  const auto refuses = [&](const std::string& words, const std::vector<std::byte>& bytes) {
    check_refusal<zc::CheckpointError>(words, [&] { model.load_buffers(bytes); });
  };
  refuses("no saved buffers", {});
  refuses("did not come from save_buffers()", std::vector<std::byte>(100, std::byte{7}));
  refuses("'mix.codes' was not saved", bytes_with({}));
  refuses("'mix.codes' has the shape [2], but was saved with [3]", bytes_with(torch::arange(3)));
  check_refusal<zc::CheckpointError>("lacks the buffer 'mix.codes'",
                                     [&] { zc::TorchModel(*make_net()).load_buffers(model.save_buffers()); });
  CHECK(distance(net->statistics->running_mean, torch::tensor(0)) == 0);
}

TEST_CASE("after its optimizer, a module has its last weights in its own type, and trains as any other") {
  const auto check = [](const zc::ThreadComm& comm, int stage, bool restoring) {
    Rank rank(comm, {stage, Format::bf16});
    rank.train(0);
    const Tensor master = rank.master("first.up.weight");
    if (restoring) rank.model.restore_module();
    rank.optimizer.reset();

    const Tensor weight = rank.net->first->up->weight;
    CHECK(weight.scalar_type() == torch::kFloat);
    CHECK(distance(weight, restoring ? master : master.to(torch::kBFloat16)) == 0);
    CHECK(rank.net->head.is_same(rank.net->embed->weight));
    rank.net->text_loss({}).backward();
    CHECK(weight.grad().defined());
    rank.optimizer = make_optimizer(rank.model, {stage}, comm);
    CHECK(rank.train(1).applied());
  };
  at_each_stage([&](const zc::ThreadComm& comm, int stage) {
    check(comm, stage, true);
    if (stage < 3) check(comm, stage, false);
  });
  zc::run_on_threads(1, [&](zc::ThreadComm comm) { check(comm, 3, false); });
}

TEST_CASE("weights that were sharded when their optimizer ended throw, and say what to call") {
  zc::run_on_threads(2, [](zc::ThreadComm comm) {
    Rank rank(comm, {3});
    const Tensor loss = rank.net->text_loss({});
    rank.optimizer.reset();
    check_refusal<c10::Error>("restore_module()", [&] { rank.net->text_loss({}); });
    check_refusal<c10::Error>("went with its optimizer", [&] { loss.backward(); });
    check_refusal("has no optimizer", [&] { rank.model.backward(loss); });
  });
}
