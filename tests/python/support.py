"""What the suites share. Every rank of a torchrun job runs every case."""

import copy
import shutil
import tempfile
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import zerocore as zc
from torch import nn

STAGES = (0, 1, 2, 3)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(8, width), nn.Linear(width, 4)
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))
        self.call: Callable[..., torch.Tensor] = nn.Module.__call__

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = self.call(block, x)
        return self.last(x).float().square().mean()


def net(seed: int = 0) -> Net:
    torch.manual_seed(seed)
    return Net()


def batch(step: int, rank: int | None = None) -> torch.Tensor:
    rank = dist.get_rank() if rank is None else rank
    return torch.randn(5, 8, generator=torch.Generator().manual_seed(100 * step + rank))


def optimizer(model: nn.Module, stage: int = 2, **settings: Any) -> zc.Optimizer:
    return zc.Optimizer(model, **{"stage": stage, "precision": "f32", "lr": 0.01, "timeout": 60} | settings)


def train(model: nn.Module, opt: torch.optim.Optimizer, steps: range) -> None:
    for step in steps:
        opt.zero_grad()
        model(batch(step)).backward()
        opt.step()


class Reference:
    """torch.optim on a copy of the model, with all ranks' batches."""

    def __init__(self, model: nn.Module, kind: type = torch.optim.AdamW, **settings: Any) -> None:
        self.model = copy.deepcopy(model)
        self.optimizer = kind(self.model.parameters(), **{"lr": 0.01} | settings)

    def backward(self, loss_of: Callable[[nn.Module, int], torch.Tensor]) -> None:
        for rank in range(dist.get_world_size()):
            (loss_of(self.model, rank) / dist.get_world_size()).backward()

    def train(self, steps: range, clip: float = float("inf")) -> list[float]:
        norms = []
        for step in steps:
            self.backward(lambda model, rank, step=step: model(batch(step, rank)))
            norms.append(nn.utils.clip_grad_norm_(self.model.parameters(), clip).item())
            self.step()
        return norms

    def step(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()


class Case(unittest.TestCase):
    def setUp(self) -> None:
        self.rank = dist.get_rank()
        made = [tempfile.mkdtemp(prefix="zerocore test ") if self.rank == 0 else None]
        dist.broadcast_object_list(made)
        self.folder = Path(made[0])

    def tearDown(self) -> None:
        dist.barrier()
        if self.rank == 0:
            shutil.rmtree(self.folder)

    def assert_masters(self, opt: zc.Optimizer, model: nn.Module, tolerance: float = 2e-5) -> None:
        for name, expected in model.named_parameters():
            torch.testing.assert_close(
                opt.read(name),
                expected.detach().float(),
                atol=tolerance,
                rtol=0,
                msg=lambda m, name=name: f"{name}: {m}",
            )

    def refused(self, pattern: str, kind: type[Exception] = zc.UsageError) -> Any:
        return self.assertRaisesRegex(kind, pattern)
