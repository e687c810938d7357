"""peer.py NAME FOLDER: PyTorch's, FSDP2's, DeepSpeed's or the Python package's entry in the race that race.py describes."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

Step = Callable[[], float]
Shapes = list[list[int]]
GRADIENT, WEIGHT, MAX_NORM = 0.001, 0.02, 1.0


def one_rank(size: int, device: str, make_update: Callable[[torch.Tensor], Callable[[torch.Tensor], None]]) -> Step:
    """From bf16 gradients to bf16 weights. An update is given the factor to divide the gradient by."""
    weight = torch.full([size], WEIGHT, dtype=torch.bfloat16, device=device)
    gradient = torch.full_like(weight, GRADIENT)
    master = weight.float().requires_grad_()
    wide = master.grad = torch.empty_like(master)
    update = make_update(master)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    @torch.no_grad()
    def step() -> float:
        wait()
        start = time.perf_counter()
        wide.copy_(gradient)
        norm = torch.dot(wide, wide).sqrt()  # on a CPU, several times as fast as vector_norm
        update(torch.clamp((norm + 1e-6) / MAX_NORM, min=1))
        weight.copy_(master)
        wait()
        return time.perf_counter() - start

    return step


def fused_adamw(master: torch.Tensor) -> Callable[[torch.Tensor], None]:
    optimizer: Any = torch.optim.AdamW([master], fused=True)

    def update(divisor: torch.Tensor) -> None:
        optimizer.grad_scale = divisor  # the hook for GradScaler clips within the fused pass
        optimizer.step()

    return update


def cpu_adam(master: torch.Tensor) -> Callable[[torch.Tensor], None]:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    optimizer = DeepSpeedCPUAdam([master], weight_decay=0.01)

    def update(divisor: torch.Tensor) -> None:
        master.grad.mul_(1 / divisor)
        optimizer.step()

    return update


class WriteGradients(torch.autograd.Function):
    """A layer with no arithmetic."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:  # noqa: ANN401
        context.shapes = [weight.shape for weight in weights]
        return x.clone()

    @staticmethod
    def backward(context: Any, dx: torch.Tensor) -> tuple[torch.Tensor, ...]:  # noqa: ANN401
        return dx, *(torch.full(shape, GRADIENT, dtype=torch.bfloat16) for shape in context.shapes)


class Unit(torch.nn.Module):
    def __init__(self, shapes: Shapes, dtype: torch.dtype) -> None:
        super().__init__()
        for index, shape in enumerate(shapes):
            self.register_parameter(f"p{index}", torch.nn.Parameter(torch.full(shape, WEIGHT, dtype=dtype)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return WriteGradients.apply(x, *self._parameters.values())


def whole_step(train: Callable[[torch.Tensor], None]) -> Step:
    def step() -> float:
        x = torch.zeros([], dtype=torch.bfloat16, requires_grad=True)
        dist.barrier()
        start = time.perf_counter()
        train(x)
        return time.perf_counter() - start

    return step


def fsdp2(units: list[Shapes], stage: int) -> Step:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    settings = {
        "mesh": dist.init_device_mesh("cpu", (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16),
        "reshard_after_forward": stage == 3,
    }
    model = torch.nn.Sequential(*(fully_shard(Unit(shapes, torch.float32), **settings) for shapes in units))
    fully_shard(model, **settings)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train(x: torch.Tensor) -> None:
        model(x).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()

    return whole_step(train)


def zerocore(units: list[Shapes], stage: int, bits: int) -> Step:
    import zerocore as zc

    model = torch.nn.Sequential(*(Unit(shapes, torch.bfloat16) for shapes in units))
    optimizer = zc.Optimizer(model, stage=stage, max_grad_norm=MAX_NORM, gradient_bits=bits, weight_bits=bits)

    def train(x: torch.Tensor) -> None:
        model(x).backward()
        optimizer.step()

    return whole_step(train)


def deepspeed_on_cpus(stage: int, bucket: int) -> dict[str, Any]:
    """Its "zero_optimization" block."""
    zero = {"stage": stage, "overlap_comm": False, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if stage == 3:  # by default, a model of this size would stay gathered between its passes
        zero |= {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": bucket, "sub_group_size": 2 * bucket}
    return zero


def deepspeed_zero(units: list[Shapes], stage: int, lean: bool) -> Step:
    import deepspeed

    bucket = 8_000_000 if lean or stage == 3 else 40_000_000  # the best of a few that were tried
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "communication_data_type": "bf16",
        "gradient_clipping": MAX_NORM,
        "zero_optimization": deepspeed_on_cpus(stage, bucket),
    }
    deepspeed.init_distributed("gloo")
    model = torch.nn.Sequential(*(Unit(shapes, torch.bfloat16) for shapes in units))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def train(x: torch.Tensor) -> None:
        engine.backward(engine(x))
        engine.step()

    return whole_step(train)


def main(name: str, folder: Path) -> None:
    task = json.loads((folder / "task.json").read_text())
    rank = os.environ["RANK"] = os.environ["LOCAL_RANK"] = os.environ.get("OMPI_COMM_WORLD_RANK", "0")
    ranks = os.environ["WORLD_SIZE"] = os.environ.get("OMPI_COMM_WORLD_SIZE", "1")
    if ranks == "1":
        update = {"PyTorch": fused_adamw, "DeepSpeed": cpu_adam}[name]
        step = one_rank(task["units"][0][0][0], task["device"], update)
    else:
        dist.init_process_group("gloo", (folder / "store").as_uri(), rank=int(rank), world_size=int(ranks))
        model = task["units"], task["stage"]
        if name == "DeepSpeed":
            step = deepspeed_zero(*model, task["lean"])
        else:
            step = fsdp2(*model) if name == "FSDP2" else zerocore(*model, task.get("bits", 0))
    with open(folder / f"orders-{rank}") as orders, open(folder / "replies", "w") as replies:
        for _ in orders:
            print(step(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, 0, file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
