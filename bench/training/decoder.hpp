// A GPT-2 or a Llama with tied embeddings. decoder.py is the same model, and draws the same first weights.
#pragma once

#include <torch/nn/module.h>
#include <torch/types.h>

#include <cstdint>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>
#include <zerocore/torch.hpp>

namespace decoder {

using at::Tensor;
using torch::nn::Module;

struct Shape {
  bool llama;  ///< RMS norms, rotary positions, a gated MLP and no biases.
  std::int64_t vocabulary, width, hidden, layers, heads, kv_heads, batch, length;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Shape, llama, vocabulary, width, hidden, layers, heads, kv_heads, batch, length)

inline Tensor drawn(at::IntArrayRef shape, at::Device device) { return torch::randn(shape, device) * 0.02; }

struct Norm : Module {
  Norm(const Shape& shape, at::Device device)
      : weight(register_parameter("weight", torch::ones({shape.width}, device))) {
    if (!shape.llama) bias = register_parameter("bias", torch::zeros({shape.width}, device));
  }

  Tensor forward(const Tensor& x) const {
    return bias.defined() ? torch::layer_norm(x, weight.sizes(), weight, bias)
                          : torch::rms_norm(x, weight.sizes(), weight, 1e-5);
  }

  Tensor weight, bias;
};

struct Dense : Module {
  Dense(const Shape& shape, at::Device device, std::int64_t in, std::int64_t out)
      : weight(register_parameter("weight", drawn({out, in}, device))) {
    if (!shape.llama) bias = register_parameter("bias", torch::zeros({out}, device));
  }

  Tensor forward(const Tensor& x) const { return torch::linear(x, weight, bias); }

  Tensor weight, bias;
};

struct Block : Module {
  Block(const Shape& sizes, at::Device device) : shape(sizes) {
    const auto dense = [&](const char* name, std::int64_t in, std::int64_t out) {
      return register_module(name, std::make_shared<Dense>(shape, device, in, out));
    };
    attention_norm = register_module("attention_norm", std::make_shared<Norm>(shape, device));
    mlp_norm = register_module("mlp_norm", std::make_shared<Norm>(shape, device));
    qkv = dense("qkv", shape.width, shape.width / shape.heads * (shape.heads + 2 * shape.kv_heads));
    merge = dense("merge", shape.width, shape.width);
    up = dense("up", shape.width, (shape.llama ? 2 : 1) * shape.hidden);
    down = dense("down", shape.hidden, shape.width);
  }

  Tensor forward(const Tensor& input, const Tensor& cos, const Tensor& sin) const {
    const auto rotate = [&](const Tensor& x) {
      if (!shape.llama) return x;
      const std::vector<Tensor> halves = x.chunk(2, -1);
      return torch::cat({halves[0] * cos - halves[1] * sin, halves[1] * cos + halves[0] * sin}, -1);
    };
    const std::vector<Tensor> parts = qkv->forward(attention_norm->forward(input))
                                          .unflatten(-1, {-1, shape.width / shape.heads})
                                          .transpose(1, 2)
                                          .split_with_sizes({shape.heads, shape.kv_heads, shape.kv_heads}, 1);
    const Tensor mixed = torch::scaled_dot_product_attention(rotate(parts[0]), rotate(parts[1]), parts[2], {}, 0,
                                                             /*is_causal=*/true, {}, /*enable_gqa=*/shape.llama);
    const Tensor x = input + merge->forward(mixed.transpose(1, 2).flatten(2));
    const Tensor wide = up->forward(mlp_norm->forward(x));
    if (!shape.llama) return x + down->forward(torch::gelu(wide, "tanh"));
    const std::vector<Tensor> halves = wide.chunk(2, -1);
    return x + down->forward(torch::silu(halves[0]) * halves[1]);
  }

  Shape shape;
  std::shared_ptr<Norm> attention_norm, mlp_norm;
  std::shared_ptr<Dense> qkv, merge, up, down;
};

struct Decoder : Module {
  Decoder(const Shape& shape, at::Device device)
      : embedding(register_parameter("embedding", drawn({shape.vocabulary, shape.width}, device))) {
    if (!shape.llama) positions = register_parameter("positions", drawn({shape.length, shape.width}, device));
    for (std::int64_t i = 0; i < shape.layers; ++i) {
      blocks.push_back(
          register_module(std::to_string(i), std::make_shared<zerocore::TorchBlock<Block>>(shape, device)));
    }
    norm = register_module("norm", std::make_shared<Norm>(shape, device));
    const std::int64_t pairs = shape.width / shape.heads / 2;
    const Tensor angles =
        torch::outer(torch::arange(shape.length, device), torch::pow(500'000, torch::arange(pairs, device) / -pairs));
    cos = angles.cos().to(at::kBFloat16);
    sin = angles.sin().to(at::kBFloat16);
  }

  /// The mean cross-entropy of each token after the first, in rows of tokens.
  Tensor loss(const Tensor& tokens) const {
    Tensor x = torch::embedding(embedding, tokens.slice(1, 0, -1));
    if (positions.defined()) x = x + positions;
    for (const auto& block : blocks) x = block->forward(x, cos, sin);
    const Tensor logits = torch::linear(norm->forward(x), embedding).to(at::kFloat);
    return torch::cross_entropy_loss(logits.flatten(0, 1), tokens.slice(1, 1).flatten());
  }

  Tensor embedding, positions, cos, sin;
  std::vector<std::shared_ptr<zerocore::TorchBlock<Block>>> blocks;
  std::shared_ptr<Norm> norm;
};

}  // namespace decoder
