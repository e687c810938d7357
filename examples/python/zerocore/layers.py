"""Divides a module into layers, and gathers each one's weights for whatever uses them."""

import copy
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from . import _core

LARGE = 1 << 20  # A module outside any list is a layer if it has this many elements of its own.
CONTAINERS = (nn.ModuleList, nn.Sequential)
# What can be asked of a parameter without its values.
METADATA = {
    "__get__",
    "__set__",
    "__delete__",
    "__len__",
    "__hash__",
    "__dir__",
    "size",
    "dim",
    "ndimension",
    "numel",
    "nelement",
    "stride",
    "storage_offset",
    "element_size",
    "is_floating_point",
    "is_complex",
    "is_contiguous",
    "get_device",
    "requires_grad_",
    "register_hook",
    "register_post_accumulate_grad_hook",
    "retain_grad",
    "is_inference",
    "_has_compatible_shallow_copy_type",
    "new_empty",
    "new_zeros",
    "new_ones",
    "new_full",
    "new_tensor",
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
    "rand_like",
    "randn_like",
    "grad",
    "backward",
}
VIEWS = {"data", "T", "mT", "H", "mH", "real"}  # attributes that need the values all the same
ADDRESSES = {
    "data_ptr",
    "const_data_ptr",
    "untyped_storage",
    "storage",
    "_typed_storage",
    "numpy",
    "__array__",
    "__dlpack__",
}


def find_layers(model: nn.Module, given: Collection[type | nn.Module] | None) -> dict[str, nn.Module]:
    """The members of the innermost lists that repeat a module and hold most of its weights, and large modules."""
    whole = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    layers = {}

    def size(module: nn.Module, recurse: bool = True) -> int:
        return sum(parameter.numel() for parameter in module.parameters(recurse))

    def is_a_stack(module: nn.Module) -> bool:
        lists = [inner for inner in module.modules() if isinstance(inner, CONTAINERS) and len(inner) > 1]
        return any(len(set(map(type, inner))) == 1 and 2 * size(inner) > size(module) for inner in lists)

    def is_layer(module: nn.Module, listed: bool) -> bool:
        if given is not None:
            return any(module is one or (isinstance(one, type) and isinstance(module, one)) for one in given)
        if type(module).forward is nn.Module.forward:
            return False
        return type(module).__name__ in whole or size(module, False) >= LARGE or (listed and not is_a_stack(module))

    def visit(module: nn.Module, path: str, listed: bool) -> None:
        for name, child in module.named_children():
            # A member of a list that cannot be called, such as another list, passes its place on to its own members.
            in_list = isinstance(module, CONTAINERS) or (listed and type(module).forward is nn.Module.forward)
            if is_layer(child, in_list):
                layers[path + name] = child
            else:
                visit(child, f"{path}{name}.", in_list)

    visit(model, "", False)
    return layers


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)


@dataclass(eq=False)
class Layer:
    """It refers to no module, so that a module's end is also its end."""

    name: str
    calls: list["Layer"]  # Those of the whole model that have begun, innermost last.
    core: _core.Layer = field(default_factory=_core.Layer)
    parameters: list[nn.Parameter] = field(default_factory=list)
    on_purpose: int = 0  # How many of its calls are `gathered` blocks.

    def enter(self) -> None:
        self.core.enter()
        self.mark(away=False)
        self.calls.append(self)

    def leave(self, results: Iterable[torch.Tensor] = ()) -> None:
        if self.calls and self.calls[-1] is self:  # It may have failed to enter.
            try:
                self.calls.pop().core.leave(list(results))
            finally:
                self.mark(away=self not in self.calls)

    def mark(self, away: bool) -> None:
        for parameter in self.parameters:
            if isinstance(parameter, Away) != away:
                kind: type = type(parameter)
                parameter.__class__ = away_class(kind) if away else kind.__bases__[1]


_of_module: weakref.WeakKeyDictionary[nn.Module, Layer] = weakref.WeakKeyDictionary()
_of_parameter: weakref.WeakValueDictionary[int, Layer] = weakref.WeakValueDictionary()


def layers_of(tensors: Iterable[torch.Tensor]) -> list[Layer]:
    return list(dict.fromkeys(layer for tensor in tensors if (layer := _of_parameter.get(id(tensor)))))


@contextmanager
def gathered(layers: list[Layer], results: Iterable[torch.Tensor] = ()) -> Iterator[None]:
    """`results` is read at the end."""
    entered = []
    try:
        for layer in layers:
            layer.enter()
            layer.on_purpose += 1
            entered.append(layer)
        yield
    finally:
        for layer in reversed(entered):
            layer.on_purpose -= 1
            while layer.calls[-1:] not in ([], [layer]):
                layer.calls[-1].leave()
            layer.leave(results)


def end_interrupted(calls: list[Layer]) -> None:
    """After a KeyboardInterrupt, PyTorch calls no forward hook."""
    while calls and calls.count(calls[-1]) > calls[-1].on_purpose:
        calls[-1].leave()


class Away:
    """The class of a parameter while its layer is not gathered. Any use of its values gathers the layer for that use."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        name = getattr(function, "__name__", "")
        is_view = name == "__get__" and getattr(getattr(function, "__self__", None), "__name__", "") in VIEWS
        away = (
            []
            if name in METADATA and not is_view
            else [t for t in tensors_in((arguments, keywords)) if isinstance(t, Away)]
        )
        results: list[torch.Tensor] = []
        with gathered(layers_of(away), results), torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **keywords)
            # A view or an address keeps its layer gathered until the weights change.
            results += away if name in ADDRESSES else [t for t in tensors_in(result) if all(t is not p for p in away)]
        return result

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        with gathered(layers_of([self])):
            return copy.deepcopy(self, memo)

    def __repr__(self: Any) -> str:
        return f"Parameter of shape {tuple(self.shape)} in {self.dtype}, sharded by zerocore"


@functools.cache
def away_class(usual: type) -> type:
    return type(usual.__name__, (Away, usual), {"__module__": usual.__module__})


# The hooks find their layer by the module, so in a copy of the module they do nothing.


@torch.compiler.disable
def _before_forward(module: nn.Module, arguments: Any) -> None:
    if layer := _of_module.get(module):
        layer.enter()


@torch.compiler.disable
def _after_forward(module: nn.Module, arguments: Any, keywords: Any, result: Any = None) -> None:
    if layer := _of_module.get(module):
        given = set(map(id, tensors_in((arguments, keywords))))
        layer.leave(tensor for tensor in tensors_in(result) if id(tensor) not in given)


def _before_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    if not keep_vars:
        _before_forward(module, ())


def _after_state_dict(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    layer = _of_module.get(module)
    if layer is None or layer.calls[-1:] != [layer]:
        return
    copies: dict[int, torch.Tensor] = {}
    try:
        with torch.inference_mode():  # A write to such a copy is an error, where it would otherwise be lost.
            for name, parameter in module.named_parameters(prefix.rstrip("."), remove_duplicate=False):
                if name in state and id(parameter) in _of_parameter:
                    if id(parameter) not in copies:
                        copies[id(parameter)] = state[name].to("cpu", copy=True)
                    state[name] = copies[id(parameter)]
    finally:
        layer.leave()


def watch(module: nn.Module, layer: Layer) -> list[Any]:
    """For a layer whose weights come and go. Returns the hooks' handles."""
    _of_module[module] = layer
    _of_parameter.update((id(parameter), layer) for parameter in layer.parameters)
    layer.mark(away=True)
    return [
        module.register_forward_pre_hook(_before_forward, prepend=True),
        module.register_forward_hook(_after_forward, with_kwargs=True, always_call=True),
        module.register_state_dict_pre_hook(_before_state_dict),
        module.register_state_dict_post_hook(_after_state_dict),
    ]


def stop_watching(model: nn.Module) -> None:
    for module in model.modules():
        if layer := _of_module.pop(module, None):
            layer.mark(away=False)
            for parameter in layer.parameters:
                _of_parameter.pop(id(parameter), None)
