"""The files of torch.save: a zip archive of one pickle, and of a record for each storage."""

import io
import pickle
import re
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

from .archive import LOCAL_HEADER, Archive
from .errors import reading, require
from .plain_data import plain
from .regions import Region
from .stand_ins import StandIn, class_for
from .tensors import Lazy, Shape, Stored, bytes_of, filling, row_major
from .unpickling import Unpickler

STORAGES = {
    torch.float64: "DoubleStorage",
    torch.float32: "FloatStorage",
    torch.float16: "HalfStorage",
    torch.bfloat16: "BFloat16Storage",
    torch.complex64: "ComplexFloatStorage",
    torch.complex128: "ComplexDoubleStorage",
    torch.int64: "LongStorage",
    torch.int32: "IntStorage",
    torch.int16: "ShortStorage",
    torch.int8: "CharStorage",
    torch.uint8: "ByteStorage",
    torch.bool: "BoolStorage",
}
ZIP64_FIELD_BYTES = 20
ALIGNMENT = 64


def view(storage: Stored | StandIn, offset: int, shape: Shape, strides: Shape, *rest: object) -> Stored | StandIn:
    if isinstance(storage, StandIn):
        return class_for(f"torch.Tensor of {storage.kind}")()
    if any(rest[2:]):
        return class_for("torch.Tensor that is a negated or conjugated view")()
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    inside = min(offset, *shape, *strides, 0) == 0 and (last < storage.numel or 0 in shape)
    require(inside, f"{storage.path} is damaged: a tensor reaches outside its storage")
    return Stored(storage.dtype, tuple(shape), storage.region, storage.start + offset, tuple(strides))


def of_newer_type(*arguments: object) -> StandIn:
    """Types with no storage class of their own, such as the 8-bit floats."""
    return class_for(f"torch.Tensor of {arguments[6]}")()


def first(value: object, *_: object) -> object:
    return value


def without_attributes(rebuild: Callable, _type: object, arguments: tuple, _attributes: object) -> object:
    return rebuild(*arguments)


TENSORS: dict[str, object] = {
    **{f"torch.{name}": dtype for dtype, name in STORAGES.items()},
    "torch._utils._rebuild_tensor_v2": view,
    "torch._utils._rebuild_tensor_v3": of_newer_type,
    "torch._utils._rebuild_parameter": first,
    "torch._utils._rebuild_parameter_with_state": first,
    "torch._tensor._rebuild_from_type_v2": without_attributes,
    "torch.jit._pickle.restore_type_tag": first,  # LibTorch wraps a dict in it
}


class Loader(Unpickler):
    def __init__(self, region: Region) -> None:
        self.archive = Archive(region)
        if "byteorder" in self.archive.records:
            require(self.archive.read("byteorder") == b"little", f"{region.path} was saved on a big-endian machine")
        super().__init__(io.BytesIO(self.archive.read("data.pkl")), TENSORS)

    def persistent_load(self, identity: tuple | str) -> Stored | StandIn:
        if isinstance(identity, str):  # protocol 0 prints the tuple
            module, name, key = re.findall(r"<class '(.+)\.(\w+)'>, '(\w+)'", identity)[0]
            identity = "storage", self.find_class(module, name), key
        kind, key = identity[1:3]
        return filling(self.archive.member(f"data/{key}"), kind) if isinstance(kind, torch.dtype) else kind()


def load(region: Region) -> Any:  # noqa: ANN401
    """What torch.load gives for these bytes, with a Stored for each tensor and a StandIn for each other object."""
    with reading(region.path):
        return plain(Loader(region).load())


@dataclass
class Storage:
    tensor: Lazy


class Saver(pickle.Pickler):
    """Pickles each Lazy as a tensor with a storage of its own. One that occurs twice stays one tensor."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)
        self.tensors: list[Lazy] = []

    def reducer_override(self, value: object) -> Any:  # noqa: ANN401
        if not isinstance(value, Lazy):
            return NotImplemented
        hooks: dict = OrderedDict()
        return torch._utils._rebuild_tensor_v2, (Storage(value), 0, value.shape, row_major(value.shape), False, hooks)

    def persistent_id(self, value: object) -> tuple | None:
        if not isinstance(value, Storage):
            return None
        self.tensors.append(tensor := value.tensor)
        return "storage", getattr(torch, STORAGES[tensor.dtype]), str(len(self.tensors) - 1), "cpu", tensor.numel


def save(tree: object, path: Path) -> None:
    saver = Saver(pickled := io.BytesIO())
    saver.dump(tree)
    with path.open("xb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in ("data.pkl", pickled.getvalue()), ("byteorder", b"little"), ("version", b"3\n"):
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        for key, tensor in enumerate(saver.tensors):
            record = zipfile.ZipInfo(f"archive/data/{key}")
            # An extra field pads the header, so that torch.load(mmap=True) gives aligned tensors.
            padding = -(file.tell() + LOCAL_HEADER.size + len(record.filename) + 4 + ZIP64_FIELD_BYTES) % ALIGNMENT
            record.extra = struct.pack(f"<2sH{padding}x", b"FB", padding)
            with archive.open(record, "w", force_zip64=True) as stream:
                stream.writelines(map(bytes_of, tensor.blocks()))
