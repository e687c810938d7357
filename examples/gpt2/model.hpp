// GPT-2 without dropout, under the names that Hugging Face gives its parameters. Only the type of the blocks is
// zerocore's. Activations are matrices with a row for each token.
#pragma once

#include <cmath>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>
#include <zerocore/torch.hpp>

#include "gpt2/product.hpp"
#include "gpt2/task.hpp"

namespace gpt2 {

using at::Tensor;
using torch::nn::Module;

/// Takes no memory, so that no rank ever holds the whole model: the values come from `import_weights`.
inline Tensor placeholder(at::IntArrayRef shape, at::Device device = at::kCPU) {
  return torch::zeros({}, device).expand(shape).detach();
}

struct Matrix : Module {
  explicit Matrix(const Tensor& values) : weight(register_parameter("weight", values)) {}

  Tensor weight;
};

struct LayerNorm : Module {
  explicit LayerNorm(const Config& config)
      : weight(register_parameter("weight", placeholder({config.n_embd}))),
        bias(register_parameter("bias", placeholder({config.n_embd}))),
        epsilon(config.layer_norm_epsilon) {}

  /// Its parameters stay in fp32, which only the CPU's kernel can mix with 16-bit activations.
  Tensor forward(const Tensor& x) const {
    const at::ScalarType type = x.is_cpu() ? weight.scalar_type() : x.scalar_type();
    return torch::layer_norm(x, weight.sizes(), weight.to(type), bias.to(type), epsilon);
  }

  Tensor weight, bias;
  double epsilon;
};

/// With a rank, it has a low-rank adapter, laid out and initialised as PEFT's.
struct Dense : Module {
  Dense(std::int64_t in, std::int64_t out, std::int64_t rank = 0)
      : weight(register_parameter("weight", placeholder({in, out}))),
        bias(register_parameter("bias", placeholder({out}))) {
    if (rank == 0) return;
    const double bound = 1 / std::sqrt(static_cast<double>(in));
    lora_a = register_module("lora_A", std::make_shared<Matrix>(torch::empty({rank, in}).uniform_(-bound, bound)));
    lora_b = register_module("lora_B", std::make_shared<Matrix>(torch::zeros({out, rank})));
  }

  Tensor forward(const Tensor& x) const {
    Tensor y = x.is_cpu() ? product(x, weight) + bias : torch::addmm(bias, x, weight);
    if (lora_a) y = y + product(product(x, lora_a->weight.t()), lora_b->weight.t());
    return y.to(x.scalar_type());
  }

  Tensor weight, bias;
  std::shared_ptr<Matrix> lora_a, lora_b;
};

struct Block : Module {
  Block(const Config& config, std::int64_t lora) : heads(config.n_head) {
    const std::int64_t width = config.n_embd;
    ln_1 = register_module("ln_1", std::make_shared<LayerNorm>(config));
    const auto attn = register_module("attn", std::make_shared<Module>());
    queries_keys_values = attn->register_module("c_attn", std::make_shared<Dense>(width, 3 * width, lora));
    merge = attn->register_module("c_proj", std::make_shared<Dense>(width, width));
    ln_2 = register_module("ln_2", std::make_shared<LayerNorm>(config));
    const auto mlp = register_module("mlp", std::make_shared<Module>());
    up = mlp->register_module("c_fc", std::make_shared<Dense>(width, config.n_inner));
    down = mlp->register_module("c_proj", std::make_shared<Dense>(config.n_inner, width));
  }

  Tensor forward(const Tensor& input, std::int64_t sequences) const {
    const Tensor x = input + merge->forward(attend(queries_keys_values->forward(ln_1->forward(input)), sequences));
    return x + down->forward(torch::gelu(up->forward(ln_2->forward(x)), "tanh"));
  }

  Tensor attend(const Tensor& packed, std::int64_t sequences) const {
    const std::vector<Tensor> parts = packed.to(packed.is_cpu() ? torch::kFloat : packed.scalar_type())
                                          .view({sequences, packed.size(0) / sequences, 3, heads, -1})
                                          .transpose(1, 3)
                                          .unbind(2);
    const Tensor mixed = torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, /*is_causal=*/true);
    return mixed.transpose(1, 2).reshape({packed.size(0), -1}).to(packed.scalar_type());
  }

  std::int64_t heads;
  std::shared_ptr<LayerNorm> ln_1, ln_2;
  std::shared_ptr<Dense> queries_keys_values, merge, up, down;
};

inline bool is_adapter(const std::string& name) { return name.find(".lora_") != std::string::npos; }

struct Gpt2 : Module {
  /// With a rank for `lora`, only the adapters train.
  Gpt2(const Config& config, std::int64_t lora) {
    const auto body = register_module("transformer", std::make_shared<Module>());
    wte = body->register_module("wte", std::make_shared<Matrix>(placeholder({config.vocab_size, config.n_embd})));
    wpe = body->register_module("wpe", std::make_shared<Matrix>(placeholder({config.n_positions, config.n_embd})));
    const auto h = body->register_module("h", std::make_shared<Module>());
    for (std::int64_t i = 0; i < config.n_layer; ++i) {
      blocks.push_back(
          h->register_module(std::to_string(i), std::make_shared<zerocore::TorchBlock<Block>>(config, lora)));
    }
    ln_f = body->register_module("ln_f", std::make_shared<LayerNorm>(config));
    register_module("lm_head", std::make_shared<Matrix>(wte->weight));
    for (const auto& named : named_parameters()) named->set_requires_grad(lora == 0 || is_adapter(named.key()));
  }

  /// As `to`, which would give each placeholder memory of its own.
  void move_to(at::Device device) const {
    for (const Tensor& parameter : parameters()) {
      const bool is_placeholder = parameter.stride(0) == 0;
      parameter.set_data(is_placeholder ? placeholder(parameter.sizes(), device) : parameter.detach().to(device));
    }
  }

  /// The mean cross-entropy of each token after the first, in rows of tokens.
  Tensor loss(const Tensor& tokens) const {
    const Tensor inputs = tokens.slice(1, 0, -1);
    Tensor x = (torch::embedding(wte->weight, inputs) + wpe->weight.slice(0, 0, inputs.size(1))).flatten(0, 1);
    for (const auto& block : blocks) x = block->forward(x, tokens.size(0));
    const Tensor logits = product(ln_f->forward(x), wte->weight.t()).to(torch::kFloat);
    return torch::cross_entropy_loss(logits, tokens.slice(1, 1).flatten());
  }

  std::shared_ptr<Matrix> wte, wpe;
  std::vector<std::shared_ptr<zerocore::TorchBlock<Block>>> blocks;
  std::shared_ptr<LayerNorm> ln_f;
};

}  // namespace gpt2
