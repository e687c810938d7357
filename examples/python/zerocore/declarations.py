"""What a program says about single parameters: their precision, their matrices, and which ranks hold what of them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from .errors import UsageError, some

Matrices = Mapping[str, list[tuple[int, ...]]]


class Part(NamedTuple):
    """A parameter is this rank's part of a tensor that tensor parallelism has cut into equal parts."""

    axis: int
    parts: int
    rank: int
    """Which part it is, from 0: this process's rank in its tensor-parallel group."""
    segments: int = 1
    """The axis consists of this many equal stretches, each of which is cut, as in a fused QKV projection."""
    grouping: int = 0
    """Parameters with as many parts have the same `rank` in a process, unless they differ in this label."""


@dataclass(frozen=True)
class Declarations:
    """The optimizer's keywords of these names."""

    keep_fp32: Collection[str]
    matrices: Matrices
    along_columns: Collection[str]
    parts: Mapping[str, Part]
    sum_over_parts: Collection[str]
    owners: dict[str, list[int]]
    pipeline_stages: int | None

    @property
    def divide_the_model(self) -> bool:
        return bool(self.parts or self.owners)

    def require_known(self, model: nn.Module) -> None:
        """The core asks about a tied parameter under its first name alone."""
        first, every = dict(model.named_parameters()), dict(model.named_parameters(remove_duplicate=False))
        for keyword in ("keep_fp32", "matrices", "along_columns", "parts", "sum_over_parts", "owners"):
            known = {*(every if keyword == "keep_fp32" else first)}
            known |= set(dict(model.named_modules())) - {""} if keyword == "owners" else set()
            if unknown := sorted({*getattr(self, keyword)} - known):
                raise UsageError(f"{keyword} names {some(unknown)}, which the model lacks, or ties to an earlier name")
        if undeclared := sorted({*self.along_columns} - self.matrices.keys()):
            raise UsageError(f"along_columns names {some(undeclared)}, whose matrices are not given")
        if nowhere := [name for name, ranks in self.owners.items() if not ranks]:
            raise UsageError(f"owners gives no rank to {some(nowhere)}")

    def owners_of(self, name: str) -> list[int]:
        """Those of the parameter, or of the innermost module around it that has any. Empty for all ranks."""
        while name and name not in self.owners:
            name = name.rpartition(".")[0]
        return self.owners.get(name, [])

    def part_of(self, name: str, parameter: torch.Tensor) -> Part:
        part = Part(*self.parts.get(name, (0, 1, 0)))
        return part._replace(axis=part.axis + parameter.dim()) if part.axis < 0 else part

    def whole_shape(self, name: str, parameter: torch.Tensor) -> torch.Size:
        part = self.part_of(name, parameter)
        parts = 1 if name in self.sum_over_parts else part.parts
        return torch.Size(size * parts if axis == part.axis else size for axis, size in enumerate(parameter.shape))

    def matrices_of(self, name: str, owner: nn.Module, parameter: torch.Tensor) -> list[tuple[int, ...]]:
        """Unless they are given, a convolution is one matrix, and any other tensor a stack of them."""
        shape = self.whole_shape(name, parameter)
        if name in self.matrices:
            return [(*matrix, 1)[:3] for matrix in self.matrices[name]]
        if len(shape) <= 2:
            return []
        if isinstance(owner, _ConvNd):
            return [(shape[0], math.prod(shape[1:]), 1)]
        return [(shape[-2], shape[-1], math.prod(shape[:-2]))]
