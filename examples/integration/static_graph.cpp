// A framework whose graph is built once and caches pointers. Its type cannot be edited, so traits make it a Model.
#include <array>
#include <string>

#include "problem.hpp"

/// The framework, which knows nothing of zerocore.
namespace graph {

struct Multiply {
  const float* weights = nullptr;
  std::vector<float> input = std::vector<float>(problem::width);
  std::vector<float> weight_gradient = input;

  void forward(std::vector<float>& x) {
    input = x;
    for (std::size_t i = 0; i < x.size(); ++i) x[i] *= weights[i];
  }

  void backward(std::vector<float>& gradient) {
    for (std::size_t i = 0; i < gradient.size(); ++i) {
      weight_gradient[i] = gradient[i] * input[i];
      gradient[i] *= weights[i];
    }
  }
};

struct Graph {
  std::array<Multiply, 2> nodes;

  /// Forward and backward in one call, with no place for a hook.
  void run(float input, float loss_scale) {
    std::vector<float> x(problem::width, input);
    for (Multiply& node : nodes) node.forward(x);
    for (float& value : x) value = (value - 1) * loss_scale;
    for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) node->backward(x);
  }
};

}  // namespace graph

/// Node i is unit i, and its weights are parameter i.
template <>
struct zerocore::ModelTraits<graph::Graph> {
  static void describe(graph::Graph& graph, Manifest& manifest) {
    for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
      const std::string name = "node" + std::to_string(i);
      manifest.add(manifest.add_unit(name), {.name = name + ".weight", .shape = {problem::width}});
    }
  }
  static void initialize(graph::Graph&, ParamId param, std::int64_t offset, std::span<float> out) {
    problem::initialize(param.index(), offset, out);
  }

  static void weights_arrived(graph::Graph& graph, const Weights& weights) {
    const std::size_t i = weights.unit().index();
    graph.nodes[i].weights = weights.view<float>(ParamId(i)).data();
  }
  static void weights_left(graph::Graph& graph, UnitId unit) { graph.nodes[unit.index()].weights = nullptr; }
};

int main() {
  return problem::check([](const zc::ThreadComm& comm, zc::ZeroStage stage) {
    graph::Graph graph;
    zc::ShardedOptimizer<graph::Graph, problem::Policies> optimizer(graph, {.groups = {{.lr = problem::rate}}}, comm,
                                                                    stage, zc::StaticScale(128));
    for (std::size_t i = 0; i < graph.nodes.size(); ++i) optimizer.keep_gathered(zc::UnitId(i));

    for (int step = 0; step < problem::steps; ++step) {
      graph.run(problem::input(comm.rank()), optimizer.loss_scale());
      zc::Pass pass = optimizer.begin_pass();
      for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
        zc::Gradients gradients = pass.open(zc::UnitId(i));
        gradients.add(zc::ParamId(i), graph.nodes[i].weight_gradient);
        gradients.commit();
      }
      pass.finish();
      optimizer.step();
    }
    return std::vector(graph.nodes[0].weights, graph.nodes[0].weights + problem::width);
  });
}
