"""Reads a pickle without importing or calling anything that it names."""

import pickle
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch

from .errors import Refusal


class Inert:
    """Stands in for an instance of another program's class, and only keeps what the pickle gives it."""

    state: Any = None

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


def inert(module: str, *names: str) -> dict[str, object]:
    return {f"{module}.{name}": Inert for name in names}


PLAIN_DATA: dict[str, object] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": tuple,
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
    # Schedulers and random states have these. Nothing that is converted does.
    "collections.Counter": dict,
    **inert("__builtin__", "set", "bytes", "bytearray", "complex"),
    **inert("_codecs", "encode"),
    **inert("torch", "device"),
}


class Unpickler(pickle.Unpickler):
    """`allowed` has what to use in place of each global, besides those of plain data."""

    def __init__(self, file: IO[bytes], path: Path, allowed: Mapping[str, object]) -> None:
        super().__init__(file)
        self.path, self.allowed = path, {**PLAIN_DATA, **allowed}

    def find_class(self, module: str, name: str) -> object:
        if (found := self.allowed.get(f"{module}.{name}")) is None:
            raise Refusal(
                f"{self.path} asks for {f'{module}.{name}'!r}, and only tensors and plain data are loaded: "
                "save it again without that object"
            )
        return found
