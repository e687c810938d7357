"""A GPT-2 or a Llama with tied embeddings. decoder.hpp is the same model, and draws the same first weights."""

from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn import Module, Parameter, functional

Shape = SimpleNamespace  # with the fields of decoder.hpp's


def drawn(*sizes: int) -> Parameter:
    return Parameter(torch.randn(sizes) * 0.02)


class Norm(Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.weight = Parameter(torch.ones(shape.width))
        self.bias = None if shape.llama else Parameter(torch.zeros(shape.width))

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return functional.rms_norm(x, self.weight.shape, self.weight, 1e-5)
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias)


class Dense(Module):
    def __init__(self, shape: Shape, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = drawn(outputs, inputs)
        self.bias = None if shape.llama else Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class Block(Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.attention_norm, self.mlp_norm = Norm(shape), Norm(shape)
        self.qkv = Dense(shape, shape.width, shape.width // shape.heads * (shape.heads + 2 * shape.kv_heads))
        self.merge = Dense(shape, shape.width, shape.width)
        self.up = Dense(shape, shape.width, (2 if shape.llama else 1) * shape.hidden)
        self.down = Dense(shape, shape.hidden, shape.width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        shape = self.shape

        def rotate(heads: Tensor) -> Tensor:
            if not shape.llama:
                return heads
            first, second = heads.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        packed = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, shape.width // shape.heads)).transpose(1, 2)
        queries, keys, values = packed.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
        mixed = functional.scaled_dot_product_attention(
            rotate(queries), rotate(keys), values, is_causal=True, enable_gqa=shape.llama
        )
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        wide = self.up(self.mlp_norm(x))
        if not shape.llama:
            return x + self.down(functional.gelu(wide, approximate="tanh"))
        gate, value = wide.chunk(2, -1)
        return x + self.down(functional.silu(gate) * value)


class Decoder(Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = drawn(shape.vocabulary, shape.width)
        self.positions = None if shape.llama else drawn(shape.length, shape.width)
        self.blocks = torch.nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = Norm(shape)
        pairs = shape.width // shape.heads // 2
        angles = torch.outer(torch.arange(shape.length), torch.pow(500_000, torch.arange(pairs) / -pairs))
        self.cos, self.sin = angles.cos().bfloat16(), angles.sin().bfloat16()

    def forward(self, tokens: Tensor) -> Tensor:
        """The mean cross-entropy of each token after the first, in rows of tokens."""
        x = functional.embedding(tokens[:, :-1], self.embedding)
        if self.positions is not None:
            x = x + self.positions
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits = functional.linear(self.norm(x), self.embedding).float()
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
