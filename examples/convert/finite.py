"""Refuses infinities and NaNs as the tensors pass. An untrainable parameter may be infinite, as a mask is."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from . import index as indexes
from .checkpoint import Checkpoint
from .errors import Refusal
from .state import AVERAGE, Run
from .tensors import Lazy


@dataclass(frozen=True)
class Finite(Lazy):
    inner: Lazy
    what: str
    may_be_infinite: bool

    def blocks(self) -> Iterator[torch.Tensor]:
        for block in self.inner.blocks():
            for extreme in map(float, torch.aminmax(block)):  # a NaN anywhere becomes both
                if math.isnan(extreme) or (math.isinf(extreme) and not self.may_be_infinite):
                    raise Refusal(f"{self.what} holds {extreme}. To convert it anyway, pass --allow-non-finite")
            yield block


def guard(tensor: Lazy, field: str, name: str, trainable: bool) -> Lazy:
    return Finite(tensor.dtype, tensor.shape, tensor, f"the {field} of {name!r}", not trainable)


def checkpoint(saved: Checkpoint) -> Checkpoint:
    files = [dict(file) for file in saved.files]
    for name, entry in saved.index["parameters"].items():
        for field in indexes.fields_of(saved.index, entry):
            for file in (files[rank] for rank, _ in indexes.slices_of(entry)):
                file[f"{field}/{name}"] = guard(file[f"{field}/{name}"], field, name, entry["trainable"])
    return Checkpoint(saved.index, files)


def run(saved: Run) -> Run:
    parameters = {}
    for name, parameter in saved.parameters.items():
        tensors = {f: guard(tensor, f, name, parameter.trainable) for f, tensor in parameter.tensors().items()}
        weight, average = tensors.pop("weight"), tensors.pop(AVERAGE, None)
        parameters[name] = replace(parameter, weight=weight, moments=tensors, average=average)
    return replace(saved, parameters=parameters)
