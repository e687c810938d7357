#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <vector>
#include <zerocore/model/random_weights.hpp>

#include "gpt/model.hpp"
#include "moe/expert_layer.hpp"

namespace moe {

/// Predicts a byte from the four before it: a sum of embeddings, two layers of experts, and a linear head.
class Model {
 public:
  Model(const ExpertGroup& group, std::uint64_t seed) : layers_(2, ExpertLayer(group)), seed_(seed) {}

  void describe(zc::Manifest& manifest) {
    embedding_unit_ = manifest.add_unit("embedding");
    embedding_ = manifest.add(embedding_unit_, {"embedding.weight", {std::int64_t{window} * bytes, width}});
    for (std::size_t i = 0; i < layers_.size(); ++i) layers_[i].describe(manifest, "layers." + std::to_string(i));
    head_unit_ = manifest.add_unit("head");
    head_ = manifest.add(head_unit_, {"head.weight", {bytes, width}});
  }

  void initialize(zc::ParamId param, std::int64_t offset, std::span<float> out) const {
    zc::fill_normal(param, offset, out, {.stddev = param == embedding_ ? 0.5 : 0.1, .seed = seed_});
  }

  /// A forward and a backward pass over tokens [first, end) of a batch. Returns their loss, each times `weight`.
  double train(zc::OptimizerBase& optimizer, const gpt::Batch& batch, int first, int end, double weight) {
    const auto for_each_lookup = [&](const auto& see) {
      for (int token = first; token < end; ++token) {
        for (int back = 0; back < window && back <= token % batch.length; ++back)
          see(token - first, back * bytes + batch.inputs[static_cast<std::size_t>(token - back)]);
      }
    };
    Matrix table = matrix_of(optimizer, optimizer.gather(embedding_unit_), embedding_);
    Matrix x = Matrix::Zero(end - first, width);
    for_each_lookup([&](int token, int row) { x.row(token) += table.row(row); });
    for (ExpertLayer& layer : layers_) x = layer.forward(optimizer, x);

    const Matrix head = matrix_of(optimizer, optimizer.gather(head_unit_), head_);
    Matrix d_scores = softmax(x * head.transpose());
    double loss = 0;
    for (int token = first; token < end; ++token) {
      float& of_target = d_scores(token - first, batch.targets[static_cast<std::size_t>(token)]);
      loss -= weight * std::log(static_cast<double>(of_target));
      of_target -= 1;
    }
    d_scores *= static_cast<float>(weight) * optimizer.loss_scale();

    zc::Pass pass = optimizer.begin_pass();
    const auto commit = [&](zc::UnitId unit, zc::ParamId param, const Matrix& gradient) {
      zc::Gradients open = pass.open(unit);
      give(optimizer, open, param, gradient);
      open.commit();
    };
    commit(head_unit_, head_, d_scores.transpose() * x);
    Matrix dx = d_scores * head;
    for (auto layer = layers_.rbegin(); layer != layers_.rend(); ++layer) dx = layer->backward(optimizer, pass, dx);
    table.setZero();
    for_each_lookup([&](int token, int row) { table.row(row) += dx.row(token); });
    commit(embedding_unit_, embedding_, table);
    pass.finish();
    return loss;
  }

 private:
  static constexpr int bytes = 256, window = 4;

  std::vector<ExpertLayer> layers_;
  std::uint64_t seed_;
  zc::UnitId embedding_unit_, head_unit_;
  zc::ParamId embedding_, head_;
};

}  // namespace moe
