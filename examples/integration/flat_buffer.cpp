// A trainer that kept its weights and gradients in flat buffers, with each kind of tensor stacked as [layers, ...].
// Its kernels stay as they were. Where they took `stack + layer * size`, they now take a view of that layer's slice.
#include <array>
#include <string>

#include "problem.hpp"

/// The trainer's own kernels. As is usual there, the backward one adds to the gradient.
namespace flat {

constexpr int layers = 2;

void multiply_forward(float* out, const float* in, const float* weight, int width) {
  for (int i = 0; i < width; ++i) out[i] = in[i] * weight[i];
}

void multiply_backward(float* d_activation, float* d_weight, const float* in, const float* weight, int width) {
  for (int i = 0; i < width; ++i) {
    d_weight[i] += d_activation[i] * in[i];
    d_activation[i] *= weight[i];
  }
}

/// Each layer is a unit, and its slice of each stack is a parameter.
struct Model {
  struct Layer {
    zc::UnitId unit;
    zc::ParamId weight;
  };
  std::array<Layer, layers> layer;
  std::vector<float> first_values;  ///< The old flat buffer, as it was read from a file: [layers, width].

  void describe(zc::Manifest& manifest) {
    for (std::size_t l = 0; l < layer.size(); ++l) {
      const std::string name = "h." + std::to_string(l);
      layer[l].unit = manifest.add_unit(name);
      layer[l].weight = manifest.add(layer[l].unit, {.name = name + ".weight", .shape = {problem::width}});
    }
  }

  void initialize(zc::ParamId param, std::int64_t offset, std::span<float> out) const {
    std::copy_n(first_values.data() + param.index() * problem::width + offset, out.size(), out.data());
  }
};

void forward_and_backward(const Model& model, zc::OptimizerBase& optimizer, float input) {
  std::array<std::vector<float>, layers + 1> activations;
  activations.fill(std::vector<float>(problem::width, input));
  for (std::size_t l = 0; l < layers; ++l) {
    const zc::Weights weights = optimizer.gather(model.layer[l].unit);
    multiply_forward(activations[l + 1].data(), activations[l].data(),
                     weights.view<float>(model.layer[l].weight).data(), problem::width);
  }

  std::vector<float>& d_activation = activations.back();
  for (float& value : d_activation) value = (value - 1) * optimizer.loss_scale();
  zc::Pass pass = optimizer.begin_pass();
  for (std::size_t l = layers; l-- > 0;) {
    const auto [unit, weight] = model.layer[l];
    const zc::Weights weights = optimizer.gather(unit);
    zc::Gradients gradients = pass.open(unit);
    multiply_backward(d_activation.data(), gradients.view<float>(weight).data(), activations[l].data(),
                      weights.view<float>(weight).data(), problem::width);
    gradients.commit();
  }
  pass.finish();
}

}  // namespace flat

int main() {
  return problem::check([](const zc::ThreadComm& comm, zc::ZeroStage stage) {
    flat::Model model;
    for (std::size_t l = 0; l < flat::layers; ++l) {
      for (int at = 0; at < problem::width; ++at) model.first_values.push_back(problem::first_weight(l, at));
    }
    zc::ShardedOptimizer<flat::Model, problem::Policies> optimizer(model, {.groups = {{.lr = problem::rate}}}, comm,
                                                                   stage, zc::StaticScale(128));
    for (int step = 0; step < problem::steps; ++step) {
      flat::forward_and_backward(model, optimizer, problem::input(comm.rank()));
      optimizer.step();
    }
    return optimizer.read(model.layer[0].weight);
  });
}
