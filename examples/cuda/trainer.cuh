// All that the model needs of zerocore, on one GPU or several.
#pragma once

#include <string_view>
#include <zerocore/cuda.cuh>
#include <zerocore/nccl.hpp>

#include "cuda/model.cuh"

namespace mlp {

/// A shard strategy, so that the stage can be a flag. A program that knows its stage names Zero3, say.
struct Stage {
  int stage;

  [[nodiscard]] zc::ShardPlan plan(const zc::ShardContext&) const { return {.stage = stage}; }
};

using Policies = zc::Policies<zc::Device<zc::CudaDevice>, zc::Comm<zc::NcclComm>, zc::Placement<zc::AutoPlacement>,
                              zc::Sharding<Stage>>;

/// One rank, on the current GPU.
class Trainer {
 public:
  struct Step {
    zc::StepResult result;
    double loss;  ///< This rank's.
  };

  Trainer(const Sizes& sizes, int stage, const zc::NcclComm& comm, int gradient_bits = 0, int weight_bits = 0)
      : model_(sizes, stream_.get()),
        optimizer_(model_, {.max_grad_norm = 1.0, .gradient_bits = gradient_bits, .weight_bits = weight_bits},
                   zc::CudaDevice({.stream = stream_.get()}), comm, Stage{stage}) {}

  [[nodiscard]] int window() const { return model_.window(); }
  zc::ShardedOptimizer<Model, Policies>& optimizer() { return optimizer_; }

  [[nodiscard]] double head_norm() { return model_.head_norm(optimizer_); }

  /// Learns from `window()` bytes of text.
  Step step(std::string_view text, double learning_rate) {
    optimizer_.group(0).lr = learning_rate;
    model_.forward_and_backward(optimizer_, text);
    return {optimizer_.step(), model_.loss()};
  }

 private:
  Stream stream_ = make_stream();
  Model model_;
  zc::ShardedOptimizer<Model, Policies> optimizer_;
};

}  // namespace mlp
