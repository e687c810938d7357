"""One rank's file of a zerocore checkpoint: safetensors, with a checksum for each 64 KiB."""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from xxhash import xxh3_64_intdigest

from . import safetensors_file
from .errors import require
from .tensors import Filled, Lazy, Stored, bytes_of

CHECKED_BYTES = 65536


def checksums(data: bytearray) -> list[int]:
    view = memoryview(data)
    return [xxh3_64_intdigest(view[at : at + CHECKED_BYTES]) for at in range(0, len(data), CHECKED_BYTES)]


def checksum_count(tensor: Lazy) -> int:
    return -(-tensor.numel * tensor.dtype.itemsize // CHECKED_BYTES)


def seal(opening: bytes, sums: array) -> int:
    return xxh3_64_intdigest(sums.tobytes(), seed=xxh3_64_intdigest(opening))


@dataclass(frozen=True)
class Verified(Lazy):
    """Its blocks begin where checked ranges do, since it has one dimension."""

    stored: Stored
    sums: array

    def blocks(self) -> Iterator[torch.Tensor]:
        done = 0
        for block in self.stored.blocks():
            found = checksums(bytes_of(block))
            expected = self.sums[done : (done := done + len(found))].tolist()
            require(found == expected, f"{self.stored.path} is damaged: a checksum is wrong")
            yield block


def load(path: Path) -> dict[str, Verified]:
    tensors = safetensors_file.load(path)
    sums = array("Q", b"".join(map(bytes_of, tensors.pop("checksums").blocks())))
    sealed = sums.pop() == seal(safetensors_file.read_opening(path), sums)
    require(sealed, f"{path} is damaged: the checksum of its header is wrong")
    verified, done = {}, 0
    for name, tensor in tensors.items():
        own = sums[done : (done := done + checksum_count(tensor))]
        verified[name] = Verified(tensor.dtype, tensor.shape, tensor, own)
    return verified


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
                sums.extend(checksums(unchecked[:whole]))
                unchecked = unchecked[whole:]
            sums.extend(checksums(unchecked))
        sums.append(seal(opening, sums))
        file.write(sums)
