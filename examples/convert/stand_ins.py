"""What takes the place of the objects in a pickle that are neither tensors nor plain data."""

import re
from typing import Any, NoReturn

from .errors import Refusal


class StandIn:
    """Keeps what the pickle gives it, and does nothing else. Any use of it as state is a refusal."""

    kind = "object"  # the class or function that the pickle names

    arguments: tuple
    state: Any
    entries: dict  # of a subclass of dict
    elements: list  # of a subclass of list or set

    def __new__(cls, /, *arguments: object, **_: object) -> "StandIn":
        self = super().__new__(cls)
        self.arguments, self.state, self.entries, self.elements = arguments, None, {}, []
        return self

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.entries[key] = value

    def append(self, element: object) -> None:
        self.elements.append(element)

    def extend(self, elements: list) -> None:
        self.elements += elements

    add = append

    def __call__(self, /, *arguments: object, **_: object) -> "StandIn":
        return type(self)(*arguments)

    def __repr__(self) -> str:
        return f"<{self.kind}>"

    def refuse(self, *_: object) -> NoReturn:
        raise Refusal(f"the converter needs a tensor or plain data where the file has {self!r}")

    __getattr__ = __getitem__ = __iter__ = __len__ = __bool__ = __float__ = __index__ = refuse


def class_for(kind: str) -> type[StandIn]:
    return type("StandIn", (StandIn,), {"kind": kind})


def is_tensor(value: object) -> bool:
    """Whether it stands for a tensor that is not read: a sparse, quantised or distributed one, or of another type."""
    return isinstance(value, StandIn) and bool(re.search(r"^torch\..*(_rebuild_|Tensor)", value.kind))


def is_module(value: object) -> bool:
    return isinstance(value, StandIn) and isinstance(value.state, dict) and "_parameters" in value.state


def require_plain(node: object, where: str) -> None:
    """Refuses, with its place, a stand-in anywhere in `node`."""
    if isinstance(node, StandIn):
        raise Refusal(f"{where} is {node!r}, which is not read: save a plain tensor, number or container there")
    if isinstance(node, dict | list | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            require_plain(child, f"{where}[{key!r}]")
