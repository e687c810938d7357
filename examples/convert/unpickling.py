"""Reads a pickle without importing or calling anything that it names."""

import pickle
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import OrderedDict
from collections.abc import Mapping
from typing import IO

import torch

from .stand_ins import StandIn, class_for


def latin_1(text: str, _encoding: str) -> bytes:
    """Protocols 0 to 2 have no other way to write bytes."""
    return text.encode("latin-1")


def reconstructor(kind: type, _base: type, contents: object) -> object:
    """How protocols 0 and 1 make an instance."""
    instance = kind()
    if isinstance(instance, StandIn) and isinstance(contents, dict):
        instance.entries = contents
    elif isinstance(instance, StandIn) and isinstance(contents, list):
        instance.elements = contents
    return instance


def class_named(*arguments: object) -> type[StandIn]:
    """For calls that may give a class, since pickle makes instances only of real ones."""
    return class_for(next((argument for argument in arguments if isinstance(argument, str)), "object"))


PLAIN_DATA: dict[str, object] = {
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *_: OrderedDict(),
    "torch.Size": tuple,
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
    "_codecs.encode": latin_1,
    "copyreg._reconstructor": reconstructor,
    "builtins.getattr": class_named,  # for a method or a nested class
    **{f"dill._dill.{name}": class_named for name in ("_create_type", "_load_type", "_create_namedtuple")},
    **{f"cloudpickle.cloudpickle.{name}": class_named for name in ("_make_skeleton_class", "_class_setstate")},
}


class Unpickler(pickle.Unpickler):
    """`known` has what to use in place of some globals, besides those of plain data. The rest get stand-ins."""

    def __init__(self, file: IO[bytes], known: Mapping[str, object]) -> None:
        super().__init__(file)
        self.known = {**PLAIN_DATA, **known}

    def find_class(self, module: str, name: str) -> object:
        # Protocols 0 to 2 use the names of Python 2.
        kind = ".".join(NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name)))
        if kind not in self.known:
            self.known[kind] = class_for(kind)
        return self.known[kind]
