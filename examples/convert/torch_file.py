"""The files of torch.save: a zip archive of one pickle, and of a record for each storage."""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

from .errors import reading, require
from .tensors import Lazy, Shape, Stored, bytes_of, row_major
from .unpickling import Inert, Unpickler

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
ZIP_MAGIC = b"PK\3\4"
LOCAL_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and the extra field, which precede the data
ZIP64_FIELD_BYTES = 20
ALIGNMENT = 64


def view(storage: Stored, offset: int, shape: Shape, strides: Shape, *rest: object) -> Stored:
    require(not any(rest[2:]), f"{storage.path} has a negated or conjugated view: save a clone of it")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    inside = min(offset, *shape, *strides, 0) == 0 and (last < storage.numel or 0 in shape)
    require(inside, f"{storage.path} is damaged: a tensor reaches outside its storage")
    start = storage.start + offset * storage.dtype.itemsize
    return Stored(storage.dtype, tuple(shape), storage.path, start, tuple(strides))


def first(value: object, *_: object) -> object:
    return value


def without_attributes(rebuild: Callable, _type: object, arguments: tuple, _attributes: object) -> object:
    return rebuild(*arguments)


TENSORS: dict[str, object] = {
    **{f"torch.{name}": dtype for dtype, name in STORAGES.items()},
    "torch._utils._rebuild_tensor_v2": view,
    "torch._utils._rebuild_parameter": first,
    "torch._utils._rebuild_parameter_with_state": first,
    "torch._tensor._rebuild_from_type_v2": without_attributes,
    "torch.Tensor": Inert,
    "torch.jit._pickle.restore_type_tag": first,  # LibTorch wraps a dict in it
}


class Window(io.RawIOBase):
    """A range of a file's bytes, as a file."""

    def __init__(self, file: IO[bytes], span: range) -> None:
        self.file, self.span = file, span
        self.seek(0)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (self.span.start, self.file.tell(), self.span.stop)[whence]
        return self.file.seek(max(origin + offset, self.span.start)) - self.span.start

    def read(self, size: int = -1) -> bytes:
        left = max(self.span.stop - self.file.tell(), 0)
        return self.file.read(left if size < 0 else min(size, left))


class Loader(Unpickler):
    def __init__(self, window: Window, path: Path, allowed: Mapping[str, object]) -> None:
        self.window, self.archive = window, zipfile.ZipFile(window)
        self.folder = self.archive.namelist()[0].partition("/")[0]
        if order := self.archive.NameToInfo.get(f"{self.folder}/byteorder"):
            require(self.archive.read(order) == b"little", f"{path} was saved on a big-endian machine")
        super().__init__(io.BytesIO(self.archive.read(f"{self.folder}/data.pkl")), path, {**TENSORS, **allowed})

    def persistent_load(self, identity: tuple) -> Stored:
        _, dtype, key, _, _ = identity
        record = self.archive.getinfo(f"{self.folder}/data/{key}")
        require(record.compress_type == zipfile.ZIP_STORED, f"{self.path} was compressed after torch.save wrote it")
        self.window.seek(record.header_offset)
        skipped = sum(LOCAL_HEADER.unpack(self.window.read(LOCAL_HEADER.size)))
        return Stored(dtype, (record.file_size // dtype.itemsize,), self.path, self.window.file.tell() + skipped, (1,))


def load(path: Path, span: range | None = None, allowed: Mapping[str, object] | None = None) -> Any:  # noqa: ANN401
    """What torch.load gives for a file, or for that range of its bytes, with a Stored for each tensor."""
    with reading(path), path.open("rb") as file:
        window = Window(file, range(path.stat().st_size) if span is None else span)
        require(window.read(4) == ZIP_MAGIC, f"{path} is not in the format that torch.save has used since PyTorch 1.6")
        return Loader(window, path, allowed or {}).load()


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
