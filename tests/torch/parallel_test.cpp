// Modules of which each rank has a part.
#include "net.hpp"

namespace {

/// Two experts, and a matrix whose two halves of rows are each cut between two ranks.
struct Divided : nn::Module {
  Tensor shared, cut;
  std::vector<Tensor> experts;

  /// A negative part stands for the whole model.
  explicit Divided(int part) {
    const auto wave = [](std::int64_t rows, double phase) {
      return (torch::arange(rows * 6) * 1.7 + phase).sin().view({rows, 6});
    };
    shared = register_parameter("shared", wave(5, part > 0 ? 9 : 0));
    cut = register_parameter("cut", part < 0 ? wave(8, 1) : own_rows(wave(8, 1), part).clone());
    for (int expert = 0; expert < 2; ++expert) {
      const bool held = part < 0 || part == expert;
      experts.push_back(
          register_parameter("expert" + std::to_string(expert), held ? wave(4, 2 + expert) : torch::zeros({4, 6})));
    }
  }

  static Tensor own_rows(const Tensor& whole, int part) {
    return whole.view({2, 2, 2, 6}).select(1, part).reshape({4, 6});
  }
};

TEST_CASE("a module's parts and experts start from their holders, and train as the whole model does") {
  Divided whole(-1);
  for (int step = 0; step < 2; ++step) {
    whole.zero_grad();
    // An expert's gradient is divided by all four ranks, of which two hold it.
    (whole.shared.sin().sum() + whole.cut.cos().sum() + (whole.experts[0].exp() + whole.experts[1].exp()).sum() / 2)
        .backward();
    for (const Tensor& parameter : whole.parameters()) parameter.detach().sub_(0.1 * parameter.grad());
  }
  for (const int stage : {1, 3}) {
    zc::run_on_threads(4, [&](const zc::ThreadComm& comm) {
      const int part = comm.rank() % 2;
      const auto own = static_cast<std::size_t>(part);
      Divided net(part);
      zc::TorchModel model(net, {.part =
                                     [&](const std::string& name, const Tensor&) {
                                       return name == "cut" ? zc::TensorPart{.parts = 2, .index = part, .segments = 2}
                                                            : zc::TensorPart{};
                                     },
                                 .owners =
                                     [](const std::string& name, const Tensor&) {
                                       return name.starts_with("expert")
                                                  ? std::vector{name.back() - '0', name.back() - '0' + 2}
                                                  : std::vector<int>();
                                     }});
      zc::AnyOptimizer optimizer(model,
                                 {.precision = Format::f32,
                                  .rule = zc::Config::Rule::sgd,
                                  .stage = stage,
                                  .options = {.groups = {{.lr = 0.1}}}},
                                 comm);
      for (int step = 0; step < 2; ++step) {
        model.backward(net.shared.sin().sum() + net.cut.cos().sum() + net.experts[own].exp().sum());
        REQUIRE(optimizer.step().applied());
      }
      for (const auto& expected : whole.named_parameters())
        CHECK(distance(torch::tensor(optimizer.read(optimizer.manifest().find(expected.key()).value())),
                       expected.value()) < 1e-6);
      check_refusal<std::exception>("lives on other ranks", [&] { static_cast<void>(net.experts[1 - own].sum()); });
      net.cut.detach().zero_();
      check_refusal("'cut' was written in place", [&] { static_cast<void>(optimizer.read(zc::ParamId(0))); });
      model.restore_module();
      CHECK(distance(net.cut, Divided::own_rows(whole.cut, part)) < 1e-6);
      CHECK(distance(net.experts[1 - own], whole.experts[1 - own]) < 1e-6);
    });
  }
}

}  // namespace
