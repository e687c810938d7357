"""Finds the ranks, and lets a rank serve the optimizer while it waits in a collective of the program's own."""

import functools
import os
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import _core
from .errors import UsageError

# ProcessGroup's methods, some of which only some versions of PyTorch have, and the functions that call them.
COLLECTIVES = {
    "barrier": "barrier",
    "broadcast": "broadcast",
    "allreduce": "all_reduce",
    "reduce": "reduce",
    "allgather": "all_gather",
    "_allgather_base": "all_gather",
    "all_gather_single": "all_gather",
    "gather": "gather",
    "gather_single": "gather",
    "scatter": "scatter",
    "reduce_scatter": "reduce_scatter",
    "_reduce_scatter_base": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all",
    "all_to_all_single": "all_to_all",
}
LISTEN_AFTER = 0.002  # seconds; most collectives end sooner


@dataclass
class Shared:
    """What the optimizers on one process group have in common."""

    host: dist.ProcessGroup | None  # A Gloo group of the same ranks, if the group has another back end for tensors.
    optimizers: weakref.WeakSet[_core.AnyOptimizer] = field(default_factory=weakref.WeakSet)


_shared: weakref.WeakKeyDictionary[dist.ProcessGroup, Shared] = weakref.WeakKeyDictionary()


def local_gpu() -> torch.device:
    """The GPU that torchrun means this rank to use."""
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


def join(group: dist.ProcessGroup | None, device: torch.device, seconds: float) -> dist.ProcessGroup | None:
    """The given group, or else the default one, which it starts under torchrun. None stands for one rank."""
    if group is None and not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return None
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=max(seconds, 1800)))
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError("this rank is not in the optimizer's process_group")
    return group if group.size() > 1 else None


def host_side(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """On all of a group's ranks. The group through which they send the host's memory."""
    if group not in _shared:
        host = None
        if dist.get_backend(group) not in ("gloo", "cpu:gloo"):
            ranks = dist.get_process_group_ranks(group)
            host = dist.new_group(ranks, backend="gloo", use_local_synchronization=group is not dist.group.WORLD)
        _shared[group] = Shared(host)
        _wrap_collectives()
    return _shared[group].host or group


def serve_in_collectives(group: dist.ProcessGroup, optimizer: _core.AnyOptimizer) -> None:
    """For as long as the optimizer lives."""
    _shared[group].optimizers.add(optimizer)


def _serve_until(work: Any, shared: Shared, call: str) -> None:
    listen_from = time.monotonic() + LISTEN_AFTER
    while shared.optimizers and not work.is_completed():
        if time.monotonic() < listen_from:
            os.sched_yield()
        elif not any([optimizer.serve_during(call) for optimizer in shared.optimizers]):
            time.sleep(0.0001)


def _serving(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    call = f"torch.distributed.{name}()"

    @functools.wraps(method)
    def collective(group: dist.ProcessGroup, *arguments: Any, **keywords: Any) -> Any:
        if (shared := _shared.get(group)) is None:
            return method(group, *arguments, **keywords)
        blocks = not getattr(keywords.get("opts", arguments[-1] if arguments else None), "asyncOp", True)
        try:
            for optimizer in shared.optimizers if blocks else ():
                optimizer.enter_outside_collective(call)
            if blocks and shared.host is not None:
                # NCCL needs one order of launches on all ranks, so the serving has to end before this one begins.
                _serve_until(arrival := shared.host.barrier(), shared, call)
                arrival.wait()
            work = method(group, *arguments, **keywords)
            if blocks and shared.host is None and work is not None:
                _serve_until(work, shared, call)
            return work
        finally:
            for optimizer in shared.optimizers:
                optimizer.leave_outside_collective()

    return collective


@functools.cache
def _wrap_collectives() -> None:
    for method, name in COLLECTIVES.items():
        if hasattr(dist.ProcessGroup, method):
            setattr(dist.ProcessGroup, method, _serving(getattr(dist.ProcessGroup, method), name))
