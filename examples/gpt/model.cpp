#include "gpt/model.hpp"

#include <cmath>
#include <utility>

#include "gpt/operations.hpp"

namespace gpt {
namespace {

/// Attention, then a perceptron. Each reads a normalised copy of the stream `x` and adds to it.
class Block {
 public:
  explicit Block(const Config& config) : attention_(config) {}

  void forward(Matrix& x, Index length, Weights w) {
    const Matrix& qkv = qkv_.forward(norm1_.forward(x, w.subspan(norm1)), w.subspan(to_qkv));
    x += out_.forward(attention_.forward(qkv, length), w.subspan(out));
    const Matrix& hidden = up_.forward(norm2_.forward(x, w.subspan(norm2)), w.subspan(up));
    x += down_.forward(relu_.forward(hidden), w.subspan(down));
  }

  void backward(Matrix& d_x, Weights w, Gradients g) {
    const auto through = [&](auto& operation, std::size_t first, const Matrix& d_y) -> const Matrix& {
      return operation.backward(d_y, w.subspan(first), g.subspan(first));
    };
    const Matrix& d_hidden = relu_.backward(through(down_, down, d_x));
    d_x += through(norm2_, norm2, through(up_, up, d_hidden));
    const Matrix& d_qkv = attention_.backward(through(out_, out, d_x));
    d_x += through(norm1_, norm1, through(qkv_, to_qkv, d_qkv));
  }

 private:
  // Where each operation's two tensors start among the layer's.
  static constexpr std::size_t norm1 = 0, to_qkv = 2, out = 4, norm2 = 6, up = 8, down = 10;

  LayerNorm norm1_, norm2_;
  Linear qkv_, out_, up_, down_;
  Attention attention_;
  SquaredRelu relu_;
};

/// Turns the stream into a distribution over the next byte. Its tensors are the embedding and a layer norm's.
class Head {
 public:
  void forward(const Matrix& x, Weights w) {
    normal_ = &norm_.forward(x, w.subspan(1));
    probabilities_.resize(x.rows(), vocabulary);
    a_times_bt(*normal_, as_matrix(w[0], x.cols()), probabilities_);
    for (Index i = 0; i < x.rows(); ++i) softmax(row(probabilities_, i));
  }

  const Matrix& backward(const Batch& batch, Weights w, Gradients g, float scale) {
    const float per_token = scale / static_cast<float>(batch.targets.size());
    d_logits_ = probabilities_ * per_token;
    for (Index i = 0; const std::uint8_t target : batch.targets) d_logits_(i++, target) -= per_token;
    at_times_b(d_logits_, *normal_, as_matrix(g[0], normal_->cols()));
    d_normal_.resizeLike(*normal_);
    a_times_b(d_logits_, as_matrix(w[0], normal_->cols()), d_normal_);
    return norm_.backward(d_normal_, w.subspan(1), g.subspan(1));
  }

  [[nodiscard]] const Matrix& probabilities() const { return probabilities_; }

 private:
  LayerNorm norm_;
  const Matrix* normal_ = nullptr;
  Matrix probabilities_, d_logits_, d_normal_;
};

}  // namespace

struct Model::Activations {
  std::size_t width;
  std::vector<Block> blocks;
  Head head = {};
  Matrix x = {}, d_x = {};
};

Model::Model(const Config& config)
    : activations_(std::make_unique<Activations>(
          Activations{static_cast<std::size_t>(config.width),
                      std::vector<Block>(static_cast<std::size_t>(config.blocks), Block(config))})) {
  const std::int64_t width = config.width;
  const auto add = [&](Tensor tensor) {
    tensor.unit = layers_.back().unit;
    layers_.back().tensors.push_back(tensors_.size());
    tensors_.push_back(std::move(tensor));
  };
  const auto add_unit = [&](const std::string& name) {
    layers_.push_back({.unit = units_.size(), .tensors = {}});
    units_.push_back(name);
  };
  const auto add_norm = [&](const std::string& name) {
    add({.name = name + ".weight", .shape = {width}, .in_layer_norm = true, .mean = 1});
    add({.name = name + ".bias", .shape = {width}, .in_layer_norm = true});
  };
  const auto add_linear = [&](const std::string& name, std::int64_t inputs, std::int64_t outputs) {
    add({.name = name + ".weight", .shape = {outputs, inputs}, .deviation = 0.06F});
    add({.name = name + ".bias", .shape = {outputs}});
  };

  add_unit("embedding");
  add({.name = "wte.weight", .shape = {vocabulary, width}, .deviation = 0.06F});
  for (int block = 0; block < config.blocks; ++block) {
    const std::string name = "h." + std::to_string(block);
    add_unit(name);
    add_norm(name + ".ln_1");
    add_linear(name + ".attn.qkv", width, 3 * width);
    add_linear(name + ".attn.out", width, width);
    add_norm(name + ".ln_2");
    add_linear(name + ".mlp.up", width, 4 * width);
    add_linear(name + ".mlp.down", 4 * width, width);
  }
  layers_.push_back(layers_.front());
  add_norm("ln_f");
}

Model::~Model() = default;

void Model::forward(std::size_t layer, const Batch& batch, Weights weights) {
  auto& [width, blocks, head, x, d_x] = *activations_;
  if (layer == 0) {
    x.resize(std::ssize(batch.inputs), static_cast<Index>(width));
    for (Index i = 0; const std::uint8_t byte : batch.inputs) {
      row(x, i++) = as_row(weights[0].subspan(byte * width, width));
    }
  } else if (layer <= blocks.size()) {
    blocks[layer - 1].forward(x, batch.length, weights);
  } else {
    head.forward(x, weights);
  }
}

std::span<const float> Model::prediction() const {
  const Matrix& probabilities = activations_->head.probabilities();
  return {&probabilities(probabilities.rows() - 1, 0), vocabulary};
}

double Model::loss(const Batch& batch) const {
  double sum = 0;
  for (Index i = 0; const std::uint8_t target : batch.targets) {
    sum -= std::log(static_cast<double>(activations_->head.probabilities()(i++, target)));
  }
  return sum / static_cast<double>(batch.targets.size());
}

void Model::backward(std::size_t layer, const Batch& batch, Weights weights, Gradients gradients, float scale) {
  auto& [width, blocks, head, x, d_x] = *activations_;
  if (layer == 0) {
    as_row(gradients[0]).setZero();
    for (Index i = 0; const std::uint8_t byte : batch.inputs) {
      as_row(gradients[0].subspan(byte * width, width)) += row(d_x, i++);
    }
  } else if (layer <= blocks.size()) {
    blocks[layer - 1].backward(d_x, weights, gradients);
  } else {
    d_x = head.backward(batch, weights, gradients, scale);
  }
}

}  // namespace gpt
