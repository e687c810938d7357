"""Spares the gradient of an embedding that is tied to the head a third copy.

Autograd adds a parameter's second gradient to its first in place, unless that is a view. A linear layer's is one.
"""

import itertools
from typing import Any

import torch
from torch import nn

from .layers import LARGE, tensors_in

NEAR_THE_END = 48  # The head is among this many nodes from a model's results.


def after_forward(model: nn.Module, arguments: Any, result: Any) -> None:
    if torch.compiler.is_compiling():
        return
    nodes = [tensor.grad_fn for tensor in tensors_in(result) if tensor.grad_fn is not None]
    for node in itertools.islice(nodes, NEAR_THE_END):
        earlier = [other for other, _ in node.next_functions if other is not None]
        weights = [other.variable for other in earlier if hasattr(other, "variable")]
        if node.name() == "TBackward0" and weights and weights[0].numel() >= LARGE:
            node.register_hook(_as_no_view)
        nodes += earlier


def _as_no_view(gradients: tuple[torch.Tensor | None], given: Any) -> tuple[torch.Tensor] | None:
    """It shares the memory, so autograd still sees whether anything else holds that."""
    return None if gradients[0] is None or torch.is_grad_enabled() else (gradients[0].data,)
