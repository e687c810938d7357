// What would be silently wrong is refused, by name.
#include "net.hpp"

namespace {

void check_not_built(const std::string& words, const std::function<void(Net&)>& prepare) {
  zc::run_on_threads(1, [&](zc::ThreadComm comm) {
    const auto net = make_net(prepare);
    check_refusal(words, [&] { const Rank rank(comm, {}, net); });
    CHECK(distance(net->text_loss({}), make_net()->text_loss({})) == 0);
  });
}

void check_not_trained(const std::string& words, const std::function<void(Net&)>& meddle) {
  zc::run_on_threads(1, [&](zc::ThreadComm comm) {
    Rank rank(comm, {2}, make_net([](Net& net) { net.first->adapter.set_requires_grad(false); }));
    meddle(*rank.net);
    check_refusal(words, [&] { rank.train(0); });
    CHECK(rank.optimizer->step().outcome() == zc::StepOutcome::discarded);
  });
}

/// Gives the CPU streams, as LibTorch's CUDA build gives a GPU. A stream's native handle points at its number.
class Streams : public c10::impl::NoOpDeviceGuardImpl<c10::kCPU> {
 public:
  Streams() : real_(registered().exchange(this)) {}
  ~Streams() override { registered() = real_; }

  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::UNSAFE, device, current);
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return &numbers_.at(static_cast<std::size_t>(stream.id()));
  }

  c10::StreamId current = 0;

 private:
  static std::atomic<const c10::impl::DeviceGuardImplInterface*>& registered() {
    return c10::impl::device_guard_impl_registry[static_cast<std::size_t>(c10::kCPU)];
  }

  const c10::impl::DeviceGuardImplInterface* real_;
  mutable std::array<int, 3> numbers_{0, 1, 2};
};

/// Is built as CudaDevice is.
struct StreamDevice {
  struct Options {
    int* stream;
  };
  explicit StreamDevice(const Options& given) : options(given) {}

  Options options;
};

}  // namespace

TEST_CASE("a parameter that cannot be handled is refused, and the module stays as it was") {
  check_not_built("'odd' has the type ComplexFloat",
                  [](Net& net) { net.register_parameter("odd", torch::ones({2}, torch::kComplexFloat)); });
  check_not_built("'odd' has the layout Sparse",
                  [](Net& net) { net.register_parameter("odd", torch::ones({2}).to_sparse()); });
  check_not_built("'odd' is on meta", [](Net& net) { net.register_parameter("odd", torch::ones({2}, torch::kMeta)); });
  check_not_built("'odd' and 'mix.weight' share memory",
                  [](Net& net) { net.register_parameter("odd", net.mix->weight.detach().t()); });
}

TEST_CASE("parameters may be empty, scalar, double, whole numbers, or cut from one tensor") {
  at_each_stage([](const zc::ThreadComm& comm, int stage) {
    Rank rank(comm, {stage}, make_net([](Net& net) {
                const Tensor flat = torch::ones({4});
                net.register_parameter("left", flat.narrow(0, 0, 2).detach());
                net.register_parameter("right", flat.narrow(0, 2, 2).detach());
                net.register_parameter("empty", torch::ones({0, 3}));
                net.register_parameter("scalar", torch::ones({}, torch::kDouble));
                net.register_parameter("codes", torch::arange(3), /*requires_grad=*/false);
              }));
    const auto own = rank.net->named_parameters();
    for (int step = 0; step < 2; ++step) {
      rank.model.backward((own["left"] * own["right"]).sum() + own["empty"].sum() + own["scalar"] * own["codes"].sum());
      const double norm = rank.optimizer->step().grad_norm();
      if (step == 0) CHECK(norm == doctest::Approx(std::sqrt(4 + 9)));
    }
    rank.optimizer.reset();
    CHECK(own["scalar"].scalar_type() == torch::kDouble);
    CHECK(own["scalar"].item<double>() == doctest::Approx(0.98).epsilon(0.002));
  });
}

TEST_CASE("a weight that is replaced behind the optimizer's back stops the next pass") {
  check_not_trained("'mix.weight' was given other memory or another shape", [](Net& net) {
    const torch::NoGradGuard no_grad;
    net.mix->weight.t_();
  });
  check_not_trained("'mix.bias' was given other memory",
                    [](Net& net) { net.mix->bias.set_data(torch::ones({width})); });
  check_not_trained("'first.adapter' did not require", [](Net& net) { net.first->adapter.set_requires_grad(true); });
}

TEST_CASE("a backward pass that goes around the loss scale throws") {
  zc::run_on_threads(1, [](zc::ThreadComm comm) {
    Rank rank(comm, {3, Format::f16});
    check_refusal("model.scale(loss).backward()", [&] { rank.net->text_loss({}).backward(); });
    CHECK(rank.optimizer->step().without_gradient().size() == rank.optimizer->manifest().parameter_count());
  });
}

TEST_CASE("a module has one optimizer at a time") {
  zc::run_on_threads(1, [](zc::ThreadComm comm) {
    Rank rank(comm, {});
    check_refusal("has an optimizer already", [&] { make_optimizer(rank.model, {}, comm); });
    check_refusal("belongs to another optimizer", [&] { const Rank second(comm, {}, rank.net); });
    CHECK(rank.train(0).applied());
  });
}

TEST_CASE("the device gets LibTorch's current stream, and work on any other is refused") {
  zc::run_on_threads(1, [](zc::ThreadComm comm) {
    Streams streams;
    streams.current = 1;
    Rank rank(comm, {});
    check_refusal("TorchModel::device()", [&] { rank.train(0); });

    streams.current = 0;
    rank.optimizer.reset();
    streams.current = 2;
    CHECK(*rank.model.device<StreamDevice>().options.stream == 2);
    rank.optimizer = make_optimizer(rank.model, {}, comm);
    CHECK(rank.train(0).applied());
    streams.current = 0;
    check_refusal("TorchModel::device()", [&] { rank.train(0); });
  });
}
