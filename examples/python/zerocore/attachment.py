"""A module's time with one optimizer. It lasts as long as the module does, unless it is closed."""

import functools
import json
import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel

from . import _core, layers, ranks, tied
from .declarations import Declarations, Part
from .errors import CheckpointError, UsageError, some
from .gradients import ShardedGradient
from .groups import MATRIX_RULES, SETTINGS, Group

WRAPPERS = (DistributedDataParallel, nn.DataParallel)
NO_WRAPPER = (
    "a model cannot have both zerocore and DistributedDataParallel or DataParallel, since zerocore averages the "
    "gradients itself: remove the wrapper. Under Hugging Face's Trainer, which adds one, use zerocore.hf.Trainer"
)


@dataclass
class Described:
    """A parameter under one of its names, as the extension module reads it."""

    name: str
    tensor: nn.Parameter
    layer: _core.Layer | None
    layer_name: str
    keep_fp32: bool
    group: int
    matrices: list[tuple[int, ...]]
    along_columns: bool
    part: Part
    sum_over_parts: bool


def buffers_of(model: nn.Module | None) -> dict[str, torch.Tensor]:
    """The tensors of its state dict that the optimizer does not hold."""
    found: dict[str, torch.Tensor] = {}
    for path, module in model.named_modules(remove_duplicate=False) if model is not None else ():
        kept = {name: b for name, b in module._buffers.items() if name not in module._non_persistent_buffers_set}
        kept |= {name: p for name, p in module._parameters.items() if p is not None and not p.is_floating_point()}
        found |= {f"{path}.{name}".lstrip("."): tensor for name, tensor in kept.items() if tensor is not None}
    return found


class Attachment:
    """It refers to the module only weakly."""

    def __init__(
        self,
        model: nn.Module,
        config: _core.Config,
        groups: list[Group],
        group: dist.ProcessGroup | None,
        chosen_layers: Collection[type | nn.Module] | None,
        declared: Declarations,
        from_rank_0: bool,
    ) -> None:
        declared.require_known(model)
        self.declared = declared
        self.parameters = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
        self.first_types = {name: parameter.dtype for name, parameter in self.parameters.items()}
        self.trainable = {name for name, parameter in self.parameters.items() if parameter.requires_grad}
        self.unset: list[str] = []  # Those that were on the meta device, and have been given no values yet.
        self.calls: list[layers.Layer] = []
        self.hooks: list[Any] = []
        found = layers.find_layers(model, chosen_layers)
        self.layers = {name: layers.Layer(name, self.calls) for name in found}
        described = self._describe(model, groups, config.rule)
        for parameter in self.parameters.values():
            if parameter.requires_grad and parameter._post_accumulate_grad_hooks is None:
                parameter._post_accumulate_grad_hooks = OrderedDict()  # A first hook would replace the optimizer's.

        config.change({"groups": [{k: v for k, v in g.items() if k in SETTINGS or k == "rule"} for g in groups]})
        host = ranks.host_side(group) if group is not None else None
        if host is not group:
            os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")  # PyTorch's communicator shares the GPU.
        module, show = weakref.ref(model), weakref.WeakMethod(self._show_gradient)
        self._names = list(self.parameters)
        self._core: _core.Training | None = _core.Training(
            described,
            declared,
            lambda: buffers_of(module()),
            lambda index: (method := show()) and method(index),
            config,
            host,
            from_rank_0,
        )
        if group is not None:
            ranks.serve_in_collectives(group, self.core)
        for name, layer in self.layers.items():
            if layer.core.comes_and_goes:
                self.hooks += layers.watch(found[name], layer)
        self._guard(model)

    @property
    def core(self) -> _core.Training:
        if self._core is None:
            raise UsageError("this optimizer was closed, or another has taken its model")
        return self._core

    def between_calls(self) -> _core.Training:
        """For work that no forward pass may be part of."""
        layers.end_interrupted(self.calls)
        return self.core

    def agree_on_unset(self, own: list[str], group: dist.ProcessGroup | None) -> None:
        """Collective. What has no values on the rank from which all have taken it has none on any."""
        if group is None or not self.declared.divide_the_model:
            self.unset = json.loads(self.core.first_text("the constructor", json.dumps(own)))
            return
        rank, lists = self.core.rank, [list[str]() for _ in range(self.core.ranks)]
        holders = {name: self.declared.owners_of(name) or range(self.core.ranks) for name in own}
        taken = [name for name in own if rank in holders[name][: None if name in self.declared.parts else 1]]
        dist.all_gather_object(lists, taken, ranks.host_side(group))
        self.unset = sorted({name for names in lists for name in names})

    def require_values(self) -> None:
        if self.unset:
            raise UsageError(
                f"{some(self.unset)} came from the meta device and have no values yet: give the optimizer "
                "weights=, or call its import_weights(), load() or write()"
            )

    def on_rank_0(self, call: str, work: Callable[[], object]) -> None:
        """Collective. If the work fails, all ranks raise."""
        failure = None
        try:
            if self.core.rank == 0:
                work()
        except Exception as error:
            failure = error
        if problem := self.core.first_text(call, f"{type(failure).__name__}: {failure}" if failure else ""):
            raise CheckpointError(f"{call} failed on rank 0: {problem}") from failure

    def close(self, model: nn.Module) -> None:
        """Collective."""
        if self._core is None:
            return
        self.between_calls().restore_module()
        self._core = None
        layers.stop_watching(model)
        for hook in self.hooks:
            hook.remove()
        for module in model.modules():
            attachments.pop(module, None)
        del model._apply, model.zero_grad

    def _describe(self, model: nn.Module, groups: list[Group], rule: str) -> list[Described]:
        declared = self.declared
        numbers = {id(parameter): number for number, group in enumerate(groups) for parameter in group["params"]}
        described = []
        homes: dict[int, layers.Layer | None] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if type(parameter).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                raise UsageError(
                    f"{name!r} is a {type(parameter).__name__}, as under FSDP, but must be a plain parameter"
                )
            path = name.split(".")
            owner = model.get_submodule(".".join(path[:-1]))
            layer = next(filter(None, (self.layers.get(".".join(path[:n])) for n in range(len(path)))), None)
            is_shared = homes.get(id(parameter), layer) is not layer  # so it stays gathered
            homes[id(parameter)] = None if is_shared else layer
            has_statistics = (
                isinstance(owner, _NormBase) and getattr(owner.running_mean, "dtype", None) == torch.float32
            )
            number = numbers.get(id(parameter), 0)
            on_matrices = parameter.requires_grad and groups[number].get("rule", rule) in MATRIX_RULES
            described.append(
                Described(
                    name,
                    parameter,
                    layer.core if layer else None,
                    layer.name if layer else "",
                    has_statistics or name in declared.keep_fp32,
                    number,
                    declared.matrices_of(name, owner, parameter) if on_matrices or name in declared.matrices else [],
                    name in declared.along_columns,
                    declared.part_of(name, parameter),
                    name in declared.sum_over_parts,
                )
            )
        for parameter in self.parameters.values():
            if home := homes[id(parameter)]:
                home.parameters.append(parameter)
        return described

    def _show_gradient(self, index: int) -> ShardedGradient | None:
        if self._core is None or torch._guards.CompileContext.try_get() is not None:  # The compiler looks at .grad too.
            return None
        return ShardedGradient(self._core, self._names[index], self.parameters[self._names[index]])

    def _guard(self, model: nn.Module) -> None:
        _refuse_later_wrappers()
        attachments.update((module, self) for module in model.modules())
        model.__dict__.update(_apply=functools.partial(_apply, model), zero_grad=functools.partial(_zero_grad, model))
        self.hooks.append(model.register_forward_pre_hook(_check_forward))
        self.hooks.append(model.register_forward_hook(tied.after_forward))
        if all(self.first_types[name] == p.dtype == torch.float32 for name, p in self.parameters.items()):
            return
        for module in model.modules():
            is_leaf = not module._modules or isinstance(module, nn.MultiheadAttention)
            if (
                is_leaf
                and not isinstance(module, _NormBase)
                and any(p.is_floating_point() for p in module.parameters(False))
            ):
                self.hooks.append(module.register_forward_pre_hook(_cast_inputs))


attachments: weakref.WeakKeyDictionary[nn.Module, Attachment] = weakref.WeakKeyDictionary()

# What follows is put on a module, and finds the attachment by the module. A copy of the module behaves as any other.


def _cast_inputs(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Values take the weights' type where they meet weights, so targets and time steps keep their precision."""
    dtype = next(p.dtype for p in module._parameters.values() if p is not None and p.is_floating_point())

    def cast(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(cast(part) for part in value)
        return value.to(dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    return cast(arguments)


def _check_forward(model: nn.Module, arguments: Any) -> None:
    if not torch.compiler.is_compiling() and (attachment := attachments.get(model)):
        attachment.require_values()
        if DistributedDataParallel._active_ddp_module is not None:
            raise UsageError(NO_WRAPPER)


def _zero_grad(model: nn.Module, set_to_none: bool = True) -> None:
    if attachment := attachments.get(model):
        attachment.between_calls().zero_grad()
    else:
        type(model).zero_grad(model, set_to_none)


def _apply(model: nn.Module, change: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> nn.Module:
    """Behind `to`, `half`, `cuda` and their kin. One that would change no parameter is allowed."""
    if not (attachment := attachments.get(model)):
        return type(model)._apply(model, change, recurse)
    for name, parameter in attachment.parameters.items():
        changed = change(torch.empty(0, dtype=parameter.dtype, device=parameter.device))
        if (changed.dtype, changed.device) != (parameter.dtype, parameter.device):
            raise UsageError(
                f"to(), half() or the like would make {name!r} {changed.dtype} on {changed.device}, but the optimizer holds "
                f"it as {parameter.dtype} on {parameter.device}: do that before building the optimizer, choose its "
                "precision, or call its close() first"
            )
    for module in model.modules():
        module._buffers.update({name: change(buffer) for name, buffer in module._buffers.items() if buffer is not None})
    return model


@functools.cache
def _refuse_later_wrappers() -> None:
    def check(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if (
            isinstance(parent, WRAPPERS)
            and child is not None
            and any(module in attachments for module in child.modules())
        ):
            raise UsageError(NO_WRAPPER)

    nn.modules.module.register_module_module_registration_hook(check)
