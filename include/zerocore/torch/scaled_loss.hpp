#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <memory>
#include <unordered_set>
#include <vector>
#include <zerocore/torch/gradient_collector.hpp>

namespace zerocore::detail::libtorch {

/// Marks the node that multiplies a loss by the loss scale, and begins the pass when autograd comes to it.
class ScaledLoss final : public torch::autograd::FunctionPreHook {
 public:
  ScaledLoss(const std::shared_ptr<GradientCollector>& collector, const Binding& binding, float scale)
      : collector_(collector), binding_(binding), scale_(scale) {}

  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& gradients) override {
    const auto collector = collector_.lock();
    if (!collector || !gradients.front().defined()) return gradients;
    float present = 1;
    binding_.in_backward([&] {
      if (binding_.optimizer->loss_scale() != 1 && has_unscaled_term())
        throw UsageError("a term was added to the loss after scale(), and would count for too little: scale the sum");
      present = collector->begin_scaled();
    });
    // A skipped step may have lowered the scale since the loss was computed.
    return present == scale_ ? gradients : std::vector{gradients.front() * (present / scale_)};
  }

 private:
  using Node = torch::autograd::Node;

  static bool is_scaling(Node* node) {
    return std::ranges::any_of(node->tensor_pre_hooks(),
                               [](const auto& hook) { return dynamic_cast<const ScaledLoss*>(hook.get()) != nullptr; });
  }

  /// Whether any gradient of the running backward pass goes around all scaling nodes.
  static bool has_unscaled_term() {
    const std::unordered_set<Node*>& graph = *torch::autograd::get_current_graph_task_nodes_in_graph();
    std::vector<Node*> ahead{torch::autograd::get_current_node().get()};  // The graph does not list its root.
    std::ranges::copy_if(graph, std::back_inserter(ahead), is_scaling);
    std::unordered_set<Node*> scaled;
    while (!ahead.empty()) {
      const Node* const node = ahead.back();
      ahead.pop_back();
      for (const torch::autograd::Edge& edge : node->next_edges()) {
        if (edge.function && scaled.insert(edge.function.get()).second) ahead.push_back(edge.function.get());
      }
    }
    return std::ranges::any_of(graph, [&](Node* node) {
      if (scaled.contains(node) || is_scaling(node)) return false;
      return node->next_edges().empty() || std::ranges::any_of(node->next_edges(), [&](const auto& edge) {
               return scaled.contains(edge.function.get());
             });
    });
  }

  std::weak_ptr<GradientCollector> collector_;
  const Binding& binding_;  ///< It lives as long as the collector.
  float scale_;
};

}  // namespace zerocore::detail::libtorch
