// Where the model meets zerocore: it describes the parameters, borrows their weights and hands over their gradients.
#pragma once

#include <algorithm>
#include <numbers>
#include <span>
#include <string>
#include <vector>
#include <zerocore/runtime.hpp>

#include "gpt/model.hpp"

namespace gpt {

namespace zc = zerocore;

/// The optimizer's groups: weight decay suits matrices, but not gains and biases. With Muon, the blocks' matrices
/// have a group of their own.
inline constexpr int decayed = 0, undecayed = 1, orthogonalised = 2;

/// A zerocore Model whose weights and gradients have the optimizer's precision, except for the layer norms', which are
/// fp32. The arithmetic is fp32 throughout, on a copy of one layer's weights at a time.
class ShardedModel {
 public:
  ShardedModel(Model& model, const zc::Config& config)
      : model_(model),
        precision_(config.precision),
        seed_(config.options.seed),
        with_muon_(config.options.groups.size() > orthogonalised) {}

  void describe(zc::Manifest& manifest) {
    for (const std::string& name : model_.units()) units_.push_back(manifest.add_unit(name));
    for (const Tensor& tensor : model_.tensors()) {
      zc::ParamSpec spec{.name = tensor.name, .shape = tensor.shape, .keep_fp32 = tensor.in_layer_norm};
      spec.group = tensor.shape.size() == 1 ? undecayed : with_muon_ && tensor.unit > 0 ? orthogonalised : decayed;
      if (tensor.name.ends_with("qkv.weight")) spec.matrices = {{tensor.shape[1], tensor.shape[1], 3}};
      params_.push_back(manifest.add(units_[tensor.unit], spec));
    }
    manifest.alias("lm_head.weight", params_.front());
  }

  /// One draw for each element, so that its value doesn't depend on how the tensor is split among the ranks.
  void initialize(zc::ParamId param, std::int64_t offset, std::span<float> out) const {
    const Tensor& tensor = model_.tensors()[param.index()];
    const double reach = std::numbers::sqrt3 * double{tensor.deviation}, mean = tensor.mean;
    zc::fill_uniform(param, offset, out, {.low = mean - reach, .high = mean + reach, .seed = seed_});
  }

  void forward(zc::OptimizerBase& opt, const Batch& batch) {
    for (std::size_t i = 0; i < model_.layers().size(); ++i) {
      const Layer& layer = model_.layers()[i];
      widen(layer, opt.gather(units_[layer.unit]));
      model_.forward(i, batch, weights_);
    }
  }

  /// The embedding's unit is opened twice, by the last layer and by the first, and zerocore adds the two.
  void backward(zc::OptimizerBase& opt, const Batch& batch) {
    zc::Pass pass = opt.begin_pass();
    for (std::size_t i = model_.layers().size(); i-- > 0;) {
      const Layer& layer = model_.layers()[i];
      widen(layer, opt.gather(units_[layer.unit]));
      model_.backward(i, batch, weights_, gradients_, opt.loss_scale());
      hand_over(layer, pass.open(units_[layer.unit]));
    }
    pass.finish();
  }

 private:
  struct Arrays {
    std::vector<float> weights, gradients;
  };

  /// A view has the parameter's own type.
  void with_view(auto& handle, std::size_t tensor, const auto& use) const {
    const auto type = model_.tensors()[tensor].in_layer_norm ? zc::Config::Precision::f32 : precision_;
    if (type == zc::Config::Precision::bf16) return use(handle.template view<zc::bf16>(params_[tensor]));
    if (type == zc::Config::Precision::f16) return use(handle.template view<zc::f16>(params_[tensor]));
    use(handle.template view<float>(params_[tensor]));
  }

  template <class From, class To>
  static void convert(std::span<From> from, std::span<To> to) {
    std::transform(from.begin(), from.end(), to.begin(), [](From value) { return static_cast<To>(value); });
  }

  /// Fills `weights_` for this layer, and gives `gradients_` the same shapes.
  void widen(const Layer& layer, const zc::Weights& gathered) {
    weights_.clear();
    gradients_.clear();
    arrays_.resize(std::max(arrays_.size(), layer.tensors.size()));
    for (std::size_t i = 0; i < layer.tensors.size(); ++i) {
      Arrays& arrays = arrays_[i];
      arrays.weights.resize(model_.tensors()[layer.tensors[i]].size());
      arrays.gradients.resize(arrays.weights.size());
      with_view(gathered, layer.tensors[i], [&](auto view) { convert(view, std::span(arrays.weights)); });
      weights_.emplace_back(arrays.weights);
      gradients_.emplace_back(arrays.gradients);
    }
  }

  /// An f16 gradient that is too large becomes infinite here, and zerocore then skips the step.
  void hand_over(const Layer& layer, zc::Gradients opening) {
    for (std::size_t i = 0; i < layer.tensors.size(); ++i) {
      with_view(opening, layer.tensors[i], [&](auto view) { convert(gradients_[i], view); });
    }
    opening.commit();
  }

  Model& model_;
  zc::Config::Precision precision_;
  std::uint64_t seed_;
  bool with_muon_;
  std::vector<zc::UnitId> units_;
  std::vector<zc::ParamId> params_;
  std::vector<Arrays> arrays_;
  std::vector<std::span<const float>> weights_;
  std::vector<std::span<float>> gradients_;
};

}  // namespace gpt
