"""The folder of a zerocore checkpoint: an index, and a file for each rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch

from . import index as indexes
from . import state_file
from .errors import reading, require
from .tensors import Interleaved, Joined, Lazy, Stored

Tensor = TypeVar("Tensor", bound=Lazy, covariant=True)


@dataclass(frozen=True)
class Checkpoint(Generic[Tensor]):
    index: dict
    files: Sequence[Mapping[str, Tensor]]


def identity(index: dict, rank: int) -> tuple[str, dict[str, str]]:
    """The name and the metadata of a rank's file."""
    return f"state-{index['stamp']}-{rank}.safetensors", {"stamp": str(index["stamp"]), "rank": str(rank)}


def read(folder: Path) -> Checkpoint[Stored]:
    with reading(folder / indexes.NAME):
        index = indexes.read(folder / indexes.NAME)
    files = []
    for rank, size in enumerate(index["file_bytes"]):
        name, metadata = identity(index, rank)
        found = (folder / name).stat().st_size
        require(found == size, f"{folder / name} is damaged: it has {found} bytes, and was saved with {size}")
        with reading(folder / name):
            files.append(state_file.load(folder / name, metadata))
    for name, entry in index["parameters"].items():
        for key in (f"{field}/{name}" for field in indexes.fields_of(index, entry)):
            for rank, count in indexes.slices_of(entry):
                fits = key in files[rank] and files[rank][key].shape == (count,)
                require(fits, f"{folder / identity(index, rank)[0]} lacks its {count} elements of {key!r}")
    return Checkpoint(index, files)


def whole(checkpoint: Checkpoint[Stored], field: str, name: str) -> Lazy:
    entry = checkpoint.index["parameters"][name]
    slices = [checkpoint.files[rank][f"{field}/{name}"] for rank, _ in indexes.slices_of(entry)]
    dtype, shape = slices[0].dtype if slices else torch.float32, tuple(entry["shape"])
    require(all(piece.dtype == dtype for piece in slices), f"the slices of {name!r} differ in type")
    return Interleaved(dtype, shape, slices, *entry["parts"]) if "parts" in entry else Joined(dtype, shape, slices)


def write(checkpoint: Checkpoint, version: int, folder: Path) -> None:
    folder.mkdir()
    sizes = []
    for rank, tensors in enumerate(checkpoint.files):
        name, metadata = identity(checkpoint.index, rank)
        state_file.save(tensors, metadata, folder / name)
        sizes.append((folder / name).stat().st_size)
    indexes.write(checkpoint.index | {"file_bytes": sizes}, version, folder / indexes.NAME)
