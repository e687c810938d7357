"""The headers of safetensors files."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import torch

from .errors import reading, require
from .regions import File, Part
from .tensors import Lazy, Stored, row_major

TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "U64": torch.uint64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
MAX_HEADER_BYTES = 100_000_000
BUFFER = "buffer/"  # before the name of a module's buffer, in a rank's file


def read_opening(path: Path) -> bytes:
    """All that precedes the data."""
    with path.open("rb") as file:
        length = int.from_bytes(prefix := file.read(8), "little")
        require(length <= MAX_HEADER_BYTES, f"{path} is not a safetensors file")
        return prefix + file.read(length)


def load(path: Path) -> dict[str, Stored]:
    """In the order of their data."""
    with reading(path):
        opening, file = read_opening(path), File(path)
        header = json.loads(opening[8:])
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            require(entry["dtype"] in TYPES, f"{name!r} in {path} has the unsupported type {entry['dtype']}")
            begin, end = (len(opening) + offset for offset in entry["data_offsets"])
            dtype, shape = TYPES[entry["dtype"]], tuple(entry["shape"])
            fits = len(opening) <= begin <= end <= file.size and end - begin == math.prod(shape) * dtype.itemsize
            require(fits, f"{path} is truncated or damaged: the data of {name!r} does not fit")
            tensors[name] = Stored(dtype, shape, Part(file, begin, end - begin), 0, row_major(shape))
        return tensors


def opening_for(tensors: Mapping[str, Lazy], metadata: dict[str, str]) -> bytes:
    """What precedes the data of these tensors, when it is written in their order. Only buffers keep their shapes."""
    type_names = {dtype: name for name, dtype in TYPES.items()}
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, tensor in tensors.items():
        begin, end = end, end + tensor.numel * tensor.dtype.itemsize
        shape = tensor.shape if name.startswith(BUFFER) else [tensor.numel]
        header[name] = {"dtype": type_names[tensor.dtype], "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    require(len(text) <= MAX_HEADER_BYTES and len(header) <= 1_000_000, "there are too many tensors for one file")
    return len(text).to_bytes(8, "little") + text
