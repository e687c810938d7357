// A residual MLP that predicts a byte from the few before it, with a hand-written backward pass.
#pragma once

#include <thrust/device_vector.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <string_view>
#include <vector>
#include <zerocore/model/random_weights.hpp>

#include "cuda/operations.cuh"

namespace mlp {

namespace zc = zerocore;

struct Sizes {
  int context = 8, width = 256, hidden = 1024, blocks = 4;
  int batch = 2048;  ///< The bytes that one rank predicts in a step.
};

class Model {
 public:
  Model(Sizes sizes, cudaStream_t stream) : sizes_(sizes), stream_(stream), gpu_(stream) {}
  /// After an exception, kernels that use its arrays may still be queued.
  ~Model() { cudaStreamSynchronize(stream_); }

  void describe(zc::Manifest& manifest) {
    const auto add = [&](zc::UnitId unit, const std::string& name, int rows, int columns) {
      deviations_.push_back(0.5F / std::sqrt(static_cast<float>(rows)));
      return Layer{unit, manifest.add(unit, {.name = name, .shape = {rows, columns}}), rows, columns};
    };
    embed_ = add(manifest.add_unit("embed"), "embed.weight", sizes_.context * vocabulary, sizes_.width);
    for (int b = 0; b < sizes_.blocks; ++b) {
      const std::string name = "block." + std::to_string(b);
      const zc::UnitId unit = manifest.add_unit(name);
      blocks_.push_back({add(unit, name + ".up", sizes_.width, sizes_.hidden),
                         add(unit, name + ".down", sizes_.hidden, sizes_.width), activations(sizes_.width),
                         activations(sizes_.hidden)});
    }
    head_ = add(manifest.add_unit("head"), "head.weight", sizes_.width, vocabulary);
  }

  void initialize(zc::ParamId p, std::int64_t offset, std::span<float> out) const {
    zc::fill_normal(p, offset, out, {.stddev = deviations_[p.index()]});
  }

  /// How many bytes `forward_and_backward` takes.
  [[nodiscard]] int window() const { return sizes_.context + sizes_.batch; }

  /// Queues both passes over `text`, which must live until `loss` has returned.
  template <class Optimizer>
  void forward_and_backward(Optimizer& optimizer, std::string_view text) {
    gpu_.copy(text_.get(), reinterpret_cast<const unsigned char*>(text.data()), window());
    forward(optimizer);
    gpu_.for_each(sizes_.batch, CrossEntropy{text_.get() + sizes_.context, logits_.get(), losses_.get(),
                                             optimizer.loss_scale() / static_cast<float>(sizes_.batch)});
    backward(optimizer);
  }

  /// The mean loss of the last batch, in nats per byte. It waits for the GPU.
  [[nodiscard]] double loss() const {
    std::vector<float> losses(static_cast<std::size_t>(sizes_.batch));
    gpu_.copy(losses.data(), losses_.get(), sizes_.batch);
    gpu_.wait();
    return std::accumulate(losses.begin(), losses.end(), 0.0) / sizes_.batch;
  }

  /// The L2 norm of the last layer's weights, which Thrust reads through their view.
  [[nodiscard]] double head_norm(zc::OptimizerBase& optimizer) const {
    const zc::Weights weights = optimizer.gather(head_.unit);
    return std::sqrt(gpu_.sum_of_squares(zc::DeviceRange(weights.view<bf16>(head_.weight))));
  }

 private:
  struct Layer {
    zc::UnitId unit;
    zc::ParamId weight;
    int inputs = 0, outputs = 0;

    [[nodiscard]] Matrix in(const zc::Weights& weights) const {
      return {weights.view<bf16>(weight).data(), inputs, outputs};
    }
    [[nodiscard]] bf16* in(zc::Gradients& gradients) const { return gradients.view<bf16>(weight).data(); }
  };

  struct Block {
    Layer up, down;
    DeviceArray<bf16> input, hidden;
  };

  template <class Optimizer>
  void forward(Optimizer& optimizer) {
    const Matrix x = batch(residual_, sizes_.width);
    gpu_.for_each(sizes_.batch * embed_.inputs, OneHot{text_.get(), one_hot_.get(), sizes_.context});
    gpu_.multiply(batch(one_hot_, embed_.inputs), embed_.in(optimizer.gather(embed_.unit)), residual_.get());
    for (const Block& block : blocks_) {
      const zc::Weights weights = optimizer.gather(block.up.unit);
      gpu_.copy(block.input.get(), x.data, sizes_.batch * sizes_.width);
      gpu_.multiply(x, block.up.in(weights), block.hidden.get());
      gpu_.for_each(sizes_.batch * sizes_.hidden, Gate{block.hidden.get(), block.hidden.get()});
      gpu_.multiply(batch(block.hidden, sizes_.hidden), block.down.in(weights), residual_.get(), 1);
    }
    gpu_.multiply(x, head_.in(optimizer.gather(head_.unit)), logits_.get());
  }

  template <class Optimizer>
  void backward(Optimizer& optimizer) {
    const Matrix d_logits = batch(logits_, vocabulary);
    const Matrix dx = batch(d_residual_, sizes_.width), d_hidden = batch(d_hidden_, sizes_.hidden);
    zc::Pass pass = optimizer.begin_pass();

    zc::Gradients gradients = pass.open(head_.unit);
    // A gradient that lies in the model's own memory is added. The other layers write theirs into views.
    gpu_.multiply(batch(residual_, sizes_.width).t(), d_logits, d_head_.data().get());
    gradients.add(head_.weight, d_head_);
    gpu_.multiply(d_logits, head_.in(optimizer.gather(head_.unit)).t(), d_residual_.get());
    gradients.commit();

    for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) {
      const zc::Weights weights = optimizer.gather(block->up.unit);
      gradients = pass.open(block->up.unit);
      gpu_.multiply(batch(block->hidden, sizes_.hidden).t(), dx, block->down.in(gradients));
      gpu_.multiply(dx, block->down.in(weights).t(), d_hidden_.get());
      gpu_.for_each(sizes_.batch * sizes_.hidden, Gate{block->hidden.get(), d_hidden_.get()});
      gpu_.multiply(batch(block->input, sizes_.width).t(), d_hidden, block->up.in(gradients));
      gpu_.multiply(d_hidden, block->up.in(weights).t(), d_residual_.get(), 1);
      gradients.commit();
    }

    gradients = pass.open(embed_.unit);
    gpu_.multiply(batch(one_hot_, embed_.inputs).t(), dx, embed_.in(gradients));
    gradients.commit();
    pass.finish();
  }

  [[nodiscard]] DeviceArray<bf16> activations(int columns) const { return device_array<bf16>(sizes_.batch * columns); }
  [[nodiscard]] Matrix batch(const DeviceArray<bf16>& array, int columns) const {
    return {array.get(), sizes_.batch, columns};
  }

  Sizes sizes_;
  cudaStream_t stream_;
  Gpu gpu_;
  Layer embed_, head_;
  std::vector<Block> blocks_;
  std::vector<float> deviations_;
  DeviceArray<unsigned char> text_ = device_array<unsigned char>(window());
  DeviceArray<float> losses_ = device_array<float>(sizes_.batch);
  DeviceArray<bf16> one_hot_ = activations(sizes_.context * vocabulary), logits_ = activations(vocabulary);
  DeviceArray<bf16> residual_ = activations(sizes_.width), d_residual_ = activations(sizes_.width);
  DeviceArray<bf16> d_hidden_ = activations(sizes_.hidden);
  thrust::device_vector<bf16> d_head_ =
      thrust::device_vector<bf16>(static_cast<std::size_t>(sizes_.width) * vocabulary);
};

}  // namespace mlp
