#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <vector>

namespace gpt {

/// A token is a byte.
inline constexpr int vocabulary = 256;

struct Config {
  int width = 96;
  int heads = 4;
  int blocks = 3;
};

/// Sequences of `length` bytes, end to end, and the byte that follows each of their bytes.
struct Batch {
  int length = 0;
  std::vector<std::uint8_t> inputs = {};
  std::vector<std::uint8_t> targets = {};
};

/// One parameter, and the distribution that its elements start from.
struct Tensor {
  std::string name;
  std::vector<std::int64_t> shape;
  std::size_t unit = 0;
  bool in_layer_norm = false;
  float mean = 0;
  float deviation = 0;

  [[nodiscard]] std::size_t size() const {
    return static_cast<std::size_t>(std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{}));
  }
};

/// A step of the forward pass: the tensors that it reads, which all lie in one unit.
struct Layer {
  std::size_t unit = 0;
  std::vector<std::size_t> tensors;
};

/// One array for each of a layer's tensors, in the layer's order.
using Weights = std::span<const std::span<const float>>;
using Gradients = std::span<const std::span<float>>;

/// The arithmetic of a GPT, in fp32. It keeps activations but no weights: the caller lends each layer its own, so
/// the model never needs them all at once. The first and the last layer share the embedding.
class Model {
 public:
  explicit Model(const Config& config);
  ~Model();

  [[nodiscard]] const std::vector<std::string>& units() const { return units_; }
  [[nodiscard]] const std::vector<Tensor>& tensors() const { return tensors_; }
  [[nodiscard]] const std::vector<Layer>& layers() const { return layers_; }

  /// Runs one layer. Call it for each, first to last.
  void forward(std::size_t layer, const Batch& batch, Weights weights);

  /// After the forward pass: the probability of each byte coming next, after the batch's last.
  [[nodiscard]] std::span<const float> prediction() const;

  /// After the forward pass: the mean cross-entropy of the targets, in nats.
  [[nodiscard]] double loss(const Batch& batch) const;

  /// Overwrites `gradients` with this layer's part of the gradient of `scale` times the loss. Call it for each
  /// layer, last to first.
  void backward(std::size_t layer, const Batch& batch, Weights weights, Gradients gradients, float scale);

 private:
  struct Activations;

  std::vector<std::string> units_;
  std::vector<Tensor> tensors_;
  std::vector<Layer> layers_;
  std::unique_ptr<Activations> activations_;
};

}  // namespace gpt
