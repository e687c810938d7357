// A framework with an autograd engine: hooks gather weights and hand over gradients, wherever the tape goes.
#include <array>
#include <deque>
#include <functional>
#include <optional>
#include <string>

#include "problem.hpp"

/// The framework, which knows nothing of zerocore.
namespace tape {

struct Parameter {
  std::span<const float> values;
  std::function<void(const std::vector<float>&)> on_gradient;
};

struct Activation {
  std::vector<float> values;
  std::vector<float> gradient = std::vector<float>(values.size());
};

class Tape {
 public:
  Activation& constant(std::vector<float> values) { return activations_.emplace_back(Activation{std::move(values)}); }

  /// It saves the parameter and not its address, so it finds the weights wherever they are in the backward pass.
  Activation& multiply(const Parameter& weight, Activation& x) {
    Activation& y = constant(x.values);
    for (std::size_t i = 0; i < y.values.size(); ++i) y.values[i] *= weight.values[i];
    on_backward([&weight, &x, &y] {
      std::vector<float> gradient(x.values.size());
      for (std::size_t i = 0; i < gradient.size(); ++i) {
        gradient[i] = y.gradient[i] * x.values[i];
        x.gradient[i] += y.gradient[i] * weight.values[i];
      }
      weight.on_gradient(gradient);
    });
    return y;
  }

  /// Runs when the backward pass gets back to this point of the forward pass.
  void on_backward(std::function<void()> hook) { entries_.push_back(std::move(hook)); }

  void backward() {
    for (; !entries_.empty(); entries_.pop_back()) entries_.back()();
  }

 private:
  std::deque<Activation> activations_;
  std::vector<std::function<void()>> entries_;
};

}  // namespace tape

struct Layer {
  tape::Parameter weight;
  zc::UnitId unit;
  zc::ParamId param;
};

struct Net {
  std::array<Layer, 2> layers;

  void describe(zc::Manifest& manifest) {
    for (Layer& layer : layers) {
      const std::string name = "layer" + std::to_string(manifest.unit_count());
      layer.unit = manifest.add_unit(name);
      layer.param = manifest.add(layer.unit, {.name = name + ".weight", .shape = {problem::width}});
    }
  }
  void initialize(zc::ParamId param, std::int64_t offset, std::span<float> out) {
    problem::initialize(param.index(), offset, out);
  }

  void weights_arrived(const zc::Weights& weights) {
    Layer& layer = layers[weights.unit().index()];
    layer.weight.values = weights.view<float>(layer.param);
  }
  void weights_left(zc::UnitId unit) { layers[unit.index()].weight.values = {}; }
};

/// One forward and backward pass. If it is left by an exception, its handles spoil the step.
class Hooks {
 public:
  explicit Hooks(zc::OptimizerBase& optimizer) : optimizer_(optimizer), pass_(optimizer.begin_pass()) {}

  tape::Activation& forward(tape::Tape& tape, Layer& layer, tape::Activation& x) {
    layer.weight.on_gradient = [this, &layer](const std::vector<float>& gradient) {
      gradients_->add(layer.param, gradient);
    };
    tape.on_backward([this] {  // at the layer's input, so it runs last
      weights_.reset();
      gradients_->commit();
    });
    const zc::Weights weights = optimizer_.gather(layer.unit);
    tape::Activation& y = tape.multiply(layer.weight, x);
    tape.on_backward([this, &layer] {  // at its output, so it runs first
      weights_ = optimizer_.gather(layer.unit);
      gradients_ = pass_.open(layer.unit);
    });
    return y;
  }

  void backward(tape::Tape& tape) {
    tape.backward();
    pass_.finish();
  }

 private:
  zc::OptimizerBase& optimizer_;
  zc::Pass pass_;
  std::optional<zc::Weights> weights_;
  std::optional<zc::Gradients> gradients_;
};

int main() {
  return problem::check([](const zc::ThreadComm& comm, zc::ZeroStage stage) {
    Net net;
    zc::ShardedOptimizer<Net, problem::Policies> optimizer(net, {.groups = {{.lr = problem::rate}}}, comm, stage,
                                                           zc::StaticScale(128));
    for (int step = 0; step < problem::steps; ++step) {
      tape::Tape tape;
      Hooks hooks(optimizer);
      tape::Activation* x = &tape.constant(std::vector(problem::width, problem::input(comm.rank())));
      for (Layer& layer : net.layers) x = &hooks.forward(tape, layer, *x);
      for (std::size_t i = 0; i < x->values.size(); ++i) x->gradient[i] = (x->values[i] - 1) * optimizer.loss_scale();
      hooks.backward(tape);
      optimizer.step();
    }
    return optimizer.read(net.layers[0].param);
  });
}
