// A tiny language model with a tower for images, and one rank's training of it.
#pragma once

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <zerocore/torch.hpp>

// c10 has a macro of this name too.
#undef CHECK
// c10::toString gives a C string, where doctest expects its own type.
#define DOCTEST_CONFIG_DOUBLE_STRINGIFY
#include "support/doctest.hpp"

#include "optimizers.hpp"

namespace nn = torch::nn;
using at::Tensor;

inline constexpr std::int64_t vocabulary = 23, width = 12;

struct Layer : nn::Module {
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(std::vector{width}));
  nn::Linear up = register_module("up", nn::Linear(width, 2 * width));
  nn::Linear down = register_module("down", nn::Linear(2 * width, width));
  Tensor adapter = register_parameter("adapter", torch::randn({width}) / 10);

  Tensor forward(const Tensor& x) { return x + down(torch::gelu(up(norm(x)))) + x * adapter; }
};

struct Batch {
  int step = 0, rank = 0, pass = 0;

  [[nodiscard]] Tensor tokens(std::int64_t shift = 0) const {
    const Tensor places = torch::arange(10).view({2, 5}) + shift;
    return (places * places + 7 * step + 3 * rank + 5 * pass) % vocabulary;
  }
  [[nodiscard]] Tensor images() const { return (torch::arange(2 * 3 * 4) + step + 9 * rank).sin().view({2, 3, 2, 2}); }
};

struct Net : nn::Module {
  template <class M, class... Arguments>
  std::shared_ptr<zc::TorchBlock<M>> block(const std::string& name, const Arguments&... arguments) {
    return register_module(name, std::make_shared<zc::TorchBlock<M>>(arguments...));
  }

  nn::Embedding embed = register_module("embed", nn::Embedding(vocabulary, width));
  std::shared_ptr<zc::TorchBlock<Layer>> first = block<Layer>("first"), second = block<Layer>("second");
  std::shared_ptr<zc::TorchBlock<nn::Conv2dImpl>> tower = block<nn::Conv2dImpl>("tower", 3, width, 2);
  std::shared_ptr<zc::TorchBlock<nn::LinearImpl>> mix = block<nn::LinearImpl>("mix", width, width);
  nn::BatchNorm1d statistics = register_module("statistics", nn::BatchNorm1d(5));
  Tensor head = register_module("head", std::make_shared<nn::Module>())->register_parameter("weight", embed->weight);

  Tensor embedded(const Batch& batch) { return embed(batch.tokens()); }
  Tensor seen(const Tensor& images) { return tower->forward(images).view({2, 1, width}); }
  Tensor loss(const Tensor& x, const Batch& batch) const {
    return torch::cross_entropy_loss(torch::linear(x, head).flatten(0, 1).to(torch::kFloat), batch.tokens(1).flatten());
  }
  Tensor text_loss(const Batch& batch) { return loss(second->forward(first->forward(embedded(batch))), batch); }
};

/// Every call gives the same weights, on whichever thread.
inline std::shared_ptr<Net> make_net(const std::function<void(Net&)>& prepare = {}, std::uint64_t seed = 1) {
  static std::mutex generator;
  const std::scoped_lock lock(generator);
  at::set_num_threads(1);
  torch::manual_seed(seed);
  auto net = std::make_shared<Net>();
  const torch::NoGradGuard no_grad;
  net->embed->weight /= 3;
  if (prepare) prepare(*net);
  return net;
}

struct Folder {
  std::string path = std::filesystem::temp_directory_path() / "zerocore-torch-XXXXXX";

  Folder() { REQUIRE(mkdtemp(path.data()) != nullptr); }
  ~Folder() { std::filesystem::remove_all(path); }
};

inline int group_of(const std::string& name, const Tensor&) { return name.ends_with("bias") ? 1 : 0; }

/// A module with its model and its optimizer.
template <class Module>
struct Trained {
  Trained(const zc::ThreadComm& comm, const Choice& choice, std::shared_ptr<Module> module = std::make_shared<Module>(),
          const zc::TorchOptions& options = {})
      : net(std::move(module)), model(*net, options), optimizer(make_optimizer(model, choice, comm)) {}

  std::shared_ptr<Module> net;
  zc::TorchModel model;
  std::shared_ptr<zc::OptimizerBase> optimizer;
};

struct Rank : Trained<Net> {
  Rank(const zc::ThreadComm& comm, const Choice& choice, std::shared_ptr<Net> module = make_net(),
       const zc::TorchOptions& options = {.group = group_of})
      : Trained(comm, choice, std::move(module), options) {}

  zc::StepResult train(int step) {
    model.backward(net->text_loss({step, optimizer->rank()}));
    return optimizer->step();
  }

  [[nodiscard]] zc::ParamId id(const std::string& name) const { return optimizer->manifest().find(name).value(); }
  [[nodiscard]] Tensor master(const std::string& name) const { return torch::tensor(optimizer->read(id(name))); }
};

/// Runs `body` on two ranks, at each stage.
inline void at_each_stage(const std::function<void(const zc::ThreadComm&, int stage)>& body) {
  for (int stage = 0; stage <= 3; ++stage) {
    zc::run_on_threads(2, [&](zc::ThreadComm comm) {
      CAPTURE(stage);
      body(comm, stage);
    });
  }
}

inline double distance(const Tensor& a, const Tensor& b) {
  return (a.detach().flatten().to(torch::kDouble) - b.detach().flatten()).abs().max().item<double>();
}

template <class Exception = zc::UsageError>
void check_refusal(const std::string& words, const std::function<void()>& call) {
  std::string message = "nothing was thrown";
  try {
    call();
  } catch (const Exception& error) {
    message = error.what();
  }
  CHECK_MESSAGE(message.find(words) != std::string::npos, "expected \"", words, "\", but: ", message);
}

/// Applies `function` without keeping its graph, and runs it again inside the backward pass.
struct Recompute : torch::autograd::Function<Recompute> {
  using Callable = std::function<Tensor(const Tensor&)>;
  struct Holder : torch::CustomClassHolder {
    Callable function;
  };

  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x, const Callable& function) {
    auto holder = c10::make_intrusive<Holder>();
    holder->function = function;
    context->saved_data["function"] = c10::IValue::make_capsule(holder);
    context->save_for_backward({x});
    return function(x);
  }

  static std::vector<Tensor> backward(torch::autograd::AutogradContext* context, const std::vector<Tensor>& gradients) {
    const Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    const torch::AutoGradMode with_gradients(true);
    static_cast<Holder&>(*context->saved_data["function"].toCapsule()).function(x).backward(gradients[0]);
    return {x.grad(), {}};
  }
};
