"""The runs that the converter's tests convert. As a program, it saves those of two ranks: convert_runs.py FOLDER."""

import argparse
import contextlib
import importlib.util
import multiprocessing
import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

BEFORE, AFTER = range(3), range(3, 7)  # the steps on each side of a checkpoint
HAS_DEEPSPEED = importlib.util.find_spec("deepspeed") is not None
WINDOW = 2  # clean steps until a loss scale grows
ZERO_RUNS = {
    "stage 1": {"zero_optimization": {"stage": 1}},
    "stage 2": {"zero_optimization": {"stage": 2, "round_robin_gradients": True, "parameter_alignment": True}},
    "stage 3": {"zero_optimization": {"stage": 3, "sub_group_size": 20, "stage3_param_persistence_threshold": 0}},
    "bf16 stage 1": {
        "zero_optimization": {"stage": 1},
        "bf16": {"enabled": True},
        "data_types": {"grad_accum_dtype": "fp32"},
    },
    "bf16 stage 3": {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}},
}


def gradient(name: str, shape: torch.Size, step: int) -> torch.Tensor:
    """Exact in 16 bits, so that every precision takes the same steps."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {step}".encode()))
    return torch.randint(-32, 33, shape, generator=generator) / 32


class Layer(nn.Module):
    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(shape) / 4), nn.Parameter(torch.randn(shape[0]) / 4)

    def forward(self, name: str, step: int) -> torch.Tensor:
        own = [(key, value) for key, value in self.named_parameters() if f"{name}.{key}" != "head.weight"]
        return sum((value.float() * gradient(f"{name}.{key}", value.shape, step)).sum() for key, value in own)


class Net(nn.Module):
    """Its loss has the gradients of `gradient`. It has odd sizes, equal shapes, a tie, a frozen layer and buffers."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(1)
        self.embed, self.up, self.down = Layer(37, 19), Layer(5, 5), Layer(5, 5)
        self.base, self.gate, self.head = Layer(3, 7).requires_grad_(False), Layer(1, 4), Layer(37, 19)
        self.head.weight = self.embed.weight
        self.register_buffer("running_mean", torch.randn(5))
        self.register_buffer("count", torch.randint(100, []))

    def forward(self, step: int) -> torch.Tensor:
        return sum(layer(name, step) for name, layer in self.named_children())


def groups_of(model: nn.Module, named: bool = False, order: int = -1) -> list[dict]:
    """Vectors, then matrices. By default each group is in reverse."""
    trained = [(name, value) for name, value in model.named_parameters() if value.requires_grad][::order]
    members = [[(n, v) if named else v for n, v in trained if (v.dim() > 1) == wide] for wide in (False, True)]
    return [{"params": members[0], "weight_decay": 0, "lr": 0.02}, {"params": members[1], "weight_decay": 0.1}]


def adamw(groups: object) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.95), eps=1e-6)


def train(step: Callable[[int], None], save: Callable[[], object]) -> None:
    for number in [*BEFORE, *AFTER]:
        if number == AFTER.start:
            save()
        step(number)


def fsdp2(folder: Path) -> dict:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard

    model, mesh = Net(), dist.init_device_mesh("cpu", (2,))
    # Its matrix is cut by columns, and its vector leaves a rank with nothing.
    fully_shard(model.gate, mesh=mesh, shard_placement_fn=lambda value: Shard(value.dim() - 1))
    fully_shard(model, mesh=mesh)
    optimizer = adamw(groups_of(model))

    def step(number: int) -> None:
        model(number).backward()
        optimizer.step()
        optimizer.zero_grad()

    def save() -> None:
        weights, state = get_state_dict(model, optimizer)
        dcp.save({"app": {"model": weights, "optim": state}, "epoch": 2}, checkpoint_id=folder)

    train(step, save)
    return {"weights": {name: value.full_tensor().detach() for name, value in model.named_parameters()}}


def zero(folder: Path, config: dict) -> dict:
    import deepspeed
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler
    from deepspeed.utils import safe_get_full_fp32_param

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Gloo will do, and needs no compiling
    model = Net()
    config = config | {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0}
    engine = deepspeed.initialize(model=model, optimizer=adamw(groups_of(model)), config=config)[0]

    def step(number: int) -> None:
        engine.backward(engine(number))
        engine.step()
        scaler.update_scale(overflow=number == 0)

    def save() -> None:
        with mock.patch.object(engine.optimizer, "loss_scaler", scaler) if stage == 2 else contextlib.nullcontext():
            engine.save_checkpoint(folder, client_state={"args": argparse.Namespace(lr=0.01)})

    # DeepSpeed refuses fp16 on most CPUs. So its scaler runs alongside, and stage 2 saves it as an fp16 run would.
    stage, scaler = config["zero_optimization"]["stage"], DynamicLossScaler(16, WINDOW, 1, 2, False)
    train(step, save)
    with deepspeed.zero.GatheredParameters(list(model.base.parameters())):
        weights = {
            name: (safe_get_full_fp32_param(value) if value.requires_grad else value).detach().float().clone()
            for name, value in model.named_parameters()
        }
    return {"weights": weights, "scale": scaler.loss_scale if stage == 2 else None}


def run_rank(folder: Path, rank: str) -> None:
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=int(rank), world_size=2)
    results = {"fsdp2": fsdp2(folder / "fsdp2")}
    if HAS_DEEPSPEED:
        results |= {name: zero(folder / name, config) for name, config in ZERO_RUNS.items()}
    torch.save(results, folder / f"results-{rank}.pt")
    dist.destroy_process_group()


def main(folder: Path) -> None:
    """Importing takes longer than the runs do, so the ranks are forked after it."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    torch.set_num_threads(1)
    for module in "torch.distributed.checkpoint.state_dict", "torch._dynamo", *["deepspeed"] * HAS_DEEPSPEED:
        importlib.import_module(module)
    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(folder, rank)) for rank in "01"]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(150)
        rank.kill()
    sys.exit(any(rank.exitcode != 0 for rank in ranks))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
