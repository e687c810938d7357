"""Tensors that stay on disk, and pass through memory in blocks."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from .errors import Refusal, require
from .regions import Region

BLOCK_ELEMENTS = 1 << 20

Shape = tuple[int, ...]
Box = tuple[range, ...]  # a range of indices along each axis


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def boxes(shape: Shape) -> Iterator[Box]:
    """Cuts a shape into boxes of at most a block, which follow each other in row-major order."""
    if math.prod(shape) <= BLOCK_ELEMENTS:
        yield from [tuple(map(range, shape))] if all(shape) else []
        return
    rows = max(1, BLOCK_ELEMENTS // math.prod(shape[1:]))
    for first in range(0, shape[0], rows):
        for rest in boxes(shape[1:]):
            yield range(first, min(first + rows, shape[0])), *rest


def bytes_of(block: torch.Tensor) -> bytearray:
    data = bytearray(block.numel() * block.element_size())
    torch.frombuffer(data, dtype=block.dtype).view(block.shape).copy_(block)
    return data


@dataclass(frozen=True)
class Lazy(ABC):
    dtype: torch.dtype
    shape: Shape

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @abstractmethod
    def blocks(self) -> Iterator[torch.Tensor]:
        """All elements in row-major order, in tensors of any shape that hold from 1 to BLOCK_ELEMENTS."""

    def __setstate__(self, state: object) -> None:
        raise Refusal("a pickle tries to alter a tensor after it was made")


@dataclass(frozen=True)
class Filled(Lazy):
    value: float = 0

    def blocks(self) -> Iterator[torch.Tensor]:
        return (torch.full([len(axis) for axis in box], self.value, dtype=self.dtype) for box in boxes(self.shape))


@dataclass(frozen=True)
class Stored(Lazy):
    """A strided view of a region. Two are equal if they view the same bytes, as tied weights do."""

    region: Region
    start: int  # in elements
    strides: Shape

    @property
    def path(self) -> Path:
        return self.region.path

    def blocks(self) -> Iterator[torch.Tensor]:
        return map(self.read, boxes(self.shape))

    def read(self, box: Box) -> torch.Tensor:
        reaches = [(len(axis) - 1) * stride for axis, stride in zip(box, self.strides, strict=True)]
        if sum(reaches) >= BLOCK_ELEMENTS:  # as in a transposed matrix
            cut = reaches.index(max(reaches))
            halves = box[cut][: len(box[cut]) // 2], box[cut][len(box[cut]) // 2 :]
            return torch.cat([self.read((*box[:cut], half, *box[cut + 1 :])) for half in halves], cut)
        first = self.start + sum(axis.start * stride for axis, stride in zip(box, self.strides, strict=True))
        data = self.region.read(first * self.dtype.itemsize, (sum(reaches) + 1) * self.dtype.itemsize)
        view = torch.frombuffer(data, dtype=self.dtype).as_strided([len(axis) for axis in box], self.strides)
        return view.clone()  # a sparse view would keep all of `data` alive

    def flat_slice(self, first: int, count: int) -> "Stored":
        require(self.strides == row_major(self.shape) or self.numel <= 1, f"a partition in {self.path} is not flat")
        require(first + count <= self.numel or count == 0, f"a partition in {self.path} is too short")
        return replace(self, shape=(count,), strides=(1,), start=self.start + first)


def filling(region: Region, dtype: torch.dtype = torch.uint8) -> Stored:
    return Stored(dtype, (region.size // dtype.itemsize,), region, 0, (1,))


def stretch(flats: Sequence[Stored], first: int, count: int) -> list[Stored]:
    """The pieces of a range of elements, in flat tensors that lie end to end."""
    pieces = []
    for flat in flats:
        if (shared := min(first + count, flat.numel) - max(first, 0)) > 0:
            pieces.append(flat.flat_slice(max(first, 0), shared))
        first -= flat.numel
    return pieces


@dataclass(frozen=True)
class Joined(Lazy):
    """The elements of its parts, one part after another."""

    parts: Sequence[Lazy]

    def blocks(self) -> Iterator[torch.Tensor]:
        return itertools.chain.from_iterable(part.blocks() for part in self.parts)


@dataclass(frozen=True)
class Interleaved(Lazy):
    """Equal parts that take turns in row-major order, with `run` elements each. The slices hold one after another."""

    slices: Sequence[Stored]
    parts: int
    run: int

    def blocks(self) -> Iterator[torch.Tensor]:
        size = self.numel // self.parts
        for turns, parts, within in boxes((size // self.run, self.parts, self.run)):
            # A box has whole runs or one turn, so its elements are consecutive in each part.
            first, count = turns.start * self.run + within.start, len(turns) * len(within)
            pieces = (piece for part in parts for piece in stretch(self.slices, part * size + first, count))
            flat = torch.cat([block for piece in pieces for block in piece.blocks()])
            yield flat.view(len(parts), len(turns), len(within)).transpose(0, 1).contiguous()


@dataclass(frozen=True)
class Tiled(Lazy):
    """Tiles that cover it, each with the index of its first corner."""

    tiles: Sequence[tuple[Shape, Stored]]

    def blocks(self) -> Iterator[torch.Tensor]:
        return map(self.read, boxes(self.shape))

    def read(self, box: Box) -> torch.Tensor:
        block = torch.empty([len(axis) for axis in box], dtype=self.dtype)
        covered = torch.zeros_like(block, dtype=torch.bool)
        for corner, tile in self.tiles:
            axes = zip(box, corner, tile.shape, strict=True)
            shared = [range(max(axis.start, at), min(axis.stop, at + size)) for axis, at, size in axes]
            if all(shared):
                to = tuple(slice(s.start - b.start, s.stop - b.start) for s, b in zip(shared, box, strict=True))
                within = tuple(range(s.start - at, s.stop - at) for s, at in zip(shared, corner, strict=True))
                block[to], covered[to] = tile.read(within), True
        require(covered.all(), f"the saved shards leave a gap in a tensor of shape {list(self.shape)}")
        return block


def number(value: Lazy | float) -> float:
    """Step counts, and at times rates, are saved as tensors."""
    return float(next(value.blocks()).item() if isinstance(value, Lazy) else value)
