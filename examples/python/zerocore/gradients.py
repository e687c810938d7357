"""What `.grad` shows between a backward pass and the step, while the gradient itself is spread over the ranks."""

import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from . import _core
from .errors import UsageError

aten = torch.ops.aten
NO_GRAD_SCALER = (
    "a GradScaler cannot be used with zerocore, which has a loss scaler of its own: remove it, choose "
    'precision="f16", and write opt.scale(loss).backward()'
)


class ShardedGradient(torch.Tensor):
    """It can be read, and multiplied in place by a number, which is all that `clip_grad_norm_` does.

    The first use completes the step's gradient. An L2 norm then costs nothing. Any other read is collective.
    """

    owner: "weakref.ref[_core.Training]"
    parameter_name: str

    @staticmethod
    def __new__(cls: Any, owner: _core.Training, name: str, like: torch.Tensor) -> "ShardedGradient":
        gradient = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        gradient.owner, gradient.parameter_name = weakref.ref(owner), name
        return gradient

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self, **_: Any) -> str:
        return f"ShardedGradient({self.parameter_name!r}, shape={tuple(self.shape)})"

    def __imul__(self, other: Any) -> Any:
        raise UsageError("that would assign to .grad: write p.grad.mul_(x) or p.grad.div_(x)")

    __itruediv__ = __imul__

    def core(self) -> _core.Training:
        if (owner := self.owner()) is None:
            raise UsageError(f"the optimizer that held the gradient of {self.parameter_name!r} is gone")
        return owner

    def whole(self) -> torch.Tensor:
        """A copy, in fp32."""
        return self.core().read_gradient(self.parameter_name).to(self.device)

    def l2_norm(self) -> torch.Tensor:
        return torch.tensor(self.core().gradient_norm(self.parameter_name), dtype=torch.float32, device=self.device)

    def numpy(self, **_: Any) -> Any:
        values = self.whole().cpu().numpy()
        values.flags.writeable = False
        return values

    def tolist(self) -> Any:
        return self.whole().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        kind, (first, *rest) = operation.overloadpacket, arguments
        targets = list(first) if isinstance(first, list | tuple) else [first]
        if all(isinstance(target, cls) for target in targets):
            if kind in (aten.detach, aten.alias):
                return cls(first.core(), first.parameter_name, first)
            if kind is aten.linalg_vector_norm and rest in ([], [2]):
                return first.l2_norm()
            if kind is aten._foreach_norm and rest in ([], [2]):
                return [target.l2_norm() for target in targets]
            divides = kind in (aten.div_, aten._foreach_div_)
            if (
                (divides or kind in (aten.mul_, aten._foreach_mul_))
                and not keywords
                and torch.as_tensor(rest[0]).numel() == 1
            ):
                factor = 1 / float(rest[0]) if divides else float(rest[0])
                for target in targets:
                    target.core().multiply_gradient(target.parameter_name, factor)
                return first if isinstance(first, cls) else None
        if kind is aten._amp_foreach_non_finite_check_and_unscale_:
            raise UsageError(NO_GRAD_SCALER)
        if operation.namespace == "c10d":
            raise UsageError(
                "a .grad was given to a collective, but zerocore averages the gradients itself: remove that"
            )
        given = {
            argument.name: value for argument, value in zip(operation._schema.arguments, arguments, strict=False)
        } | keywords
        for argument in operation._schema.arguments:
            value = given.get(argument.name)
            for aliased in (value if isinstance(value, list | tuple) else [value]) if argument.alias_info else ():
                if isinstance(aliased, cls):
                    raise UsageError(
                        f"{kind.__name__} would change the gradient of {aliased.parameter_name!r} or make a view of it, "
                        "but that is sharded. It can be read, as by clone(), clipped by its norm or multiplied by a "
                        "number. To drop it, call opt.zero_grad()"
                    )
        arguments, keywords = tree_map_only(cls, cls.whole, (arguments, keywords))
        return operation(*arguments, **keywords)
