"""One rank's file of a zerocore checkpoint: safetensors, with a checksum for each 64 KiB."""

import json
from array import array
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from xxhash import xxh3_64_intdigest

from . import safetensors_file
from .errors import require
from .regions import CHECKED_BYTES, Checked, checksums
from .tensors import Filled, Lazy, Stored, bytes_of


def checksum_count(tensor: Lazy) -> int:
    return -(-tensor.numel * tensor.dtype.itemsize // CHECKED_BYTES)


def seal(opening: bytes, sums: array) -> int:
    return xxh3_64_intdigest(sums.tobytes(), seed=xxh3_64_intdigest(opening))


def load(path: Path, metadata: dict[str, str]) -> dict[str, Stored]:
    """The file must have this metadata."""
    tensors, opening = safetensors_file.load(path), safetensors_file.read_opening(path)
    damage = f"{path} is damaged: the checksum of its header is wrong"
    require("checksums" in tensors, damage)
    sums = array("Q", b"".join(tensors.pop("checksums").region.pieces()))
    require(sums.pop() == seal(opening, sums), damage)
    found = json.loads(opening[8:])["__metadata__"]
    require(found.items() >= metadata.items(), f"{path} belongs to another checkpoint or rank")
    done = 0
    for name, tensor in tensors.items():
        own = sums[done : (done := done + checksum_count(tensor))]
        tensors[name] = replace(tensor, region=Checked(tensor.region, name, own))
    return tensors


def save(tensors: Mapping[str, Lazy], metadata: dict[str, str], path: Path) -> None:
    """Each block is converted to the type that its tensor states."""
    table = Filled(torch.uint64, (sum(map(checksum_count, tensors.values())) + 1,))
    opening = safetensors_file.opening_for({**tensors, "checksums": table}, metadata)
    sums = array("Q")
    with path.open("xb") as file:
        file.write(opening)
        for tensor in tensors.values():
            unchecked = bytearray()
            for block in tensor.blocks():
                file.write(data := bytes_of(block.to(tensor.dtype)))
                unchecked += data
                whole = len(unchecked) - len(unchecked) % CHECKED_BYTES
                sums.extend(checksums(memoryview(unchecked)[:whole]))
                unchecked = unchecked[whole:]
            sums.extend(checksums(memoryview(unchecked)))
        sums.append(seal(opening, sums))
        file.write(sums)
