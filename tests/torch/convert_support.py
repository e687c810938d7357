"""What the converter's tests share. They call it in this process."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Callable, Iterable
from pathlib import Path
from unittest import mock

import convert_runs as runs
import torch
import xxhash
from convert_runs import AFTER, BEFORE, Net, adamw, gradient, groups_of
from torch import nn

ROOT = Path(__file__).resolve().parents[2]
with mock.patch.object(sys, "path", [str(ROOT / "examples"), str(ROOT / "tests/checkpoint"), *sys.path]):
    import python_peer as peer
    from convert import cli, regions, tensors

__all__ = ["peer", "regions", "tensors"]

Optimizer = torch.optim.Optimizer
TOLERANCE = {"rtol": 0, "atol": 1e-6}


class Lion(Optimizer):
    """PyTorch has none. This one saves what the lion-pytorch package does."""

    def __init__(self, groups: list[dict]) -> None:
        super().__init__(groups, {"lr": 0.003, "betas": (0.85, 0.97), "weight_decay": 0})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for value in (value for value in group["params"] if value.grad is not None):
                mean = self.state[value].setdefault("exp_avg", torch.zeros_like(value))
                value *= 1 - group["lr"] * group["weight_decay"]
                value -= group["lr"] * value.grad.lerp(mean, group["betas"][0]).sign()
                mean.lerp_(value.grad, 1 - group["betas"][1])


RULES: dict[str, Callable[[list[dict]], Optimizer]] = {
    "AdamW": adamw,
    "Adam": lambda groups: torch.optim.Adam(groups, lr=torch.tensor(0.01), fused=True),
    "Sgd": lambda groups: torch.optim.SGD(groups, lr=0.01, momentum=0.9, dampening=0.2),
    "Lion": Lion,
}


class LeavesMarker:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __reduce__(self) -> tuple:
        return os.mkdir, (str(self.path),)


def gradients(model: nn.Module, step: int, idle: Iterable[str] = ()) -> dict[str, torch.Tensor]:
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad and name not in idle}
    return {name: gradient(name, value.shape, step) for name, value in trained.items()}


def train(model: nn.Module, optimizer: Optimizer, steps: Iterable[int], idle: Iterable[str] = ()) -> None:
    for step in steps:
        for name, values in gradients(model, step, idle).items():
            model.get_parameter(name).grad = torch.empty_like(model.get_parameter(name)).copy_(values)
        optimizer.step()
        optimizer.zero_grad()


def names_of(model: nn.Module, optimizer: Optimizer) -> dict:
    first = {value: name for name, value in model.named_parameters()}
    return {
        "groups": [[first[value] for value in group["params"]] for group in optimizer.param_groups],
        "tied": {n: first[value] for n, value in model.named_parameters(remove_duplicate=False) if n != first[value]},
        "buffers": [name for name, _ in model.named_buffers()],
    }


class Converting(unittest.TestCase):
    program: str | None = None  # torch_resume

    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory(" a")))
        self.enterContext(mock.patch.object(tensors, "BLOCK_ELEMENTS", 1 << 16))
        self.paths = (self.folder / str(number) for number in range(1000))

    def saved(self, tree: object) -> Path:
        torch.save(tree, path := next(self.paths))
        return path

    def saved_run(self, model: nn.Module, optimizer: Optimizer, **others: object) -> Path:
        train(model, optimizer, BEFORE)
        return self.saved({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **others})

    def named_run(self) -> dict:
        """The state dicts of an AdamW run, which is kept as `model` and `optimizer`."""
        self.model = Net()
        self.optimizer = adamw(groups_of(self.model, named=True))
        train(self.model, self.optimizer, BEFORE)
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def assert_holds(self, checkpoint: Path, model: nn.Module, optimizer: Optimizer) -> None:
        """By the reader that follows the format's specification."""
        parameters = dict(model.named_parameters())
        assert_same(read_field(checkpoint, "weight"), parameters)
        for moment in "exp_avg", "exp_avg_sq":
            expected = {name: optimizer.state[v][moment] for name, v in parameters.items() if v.requires_grad}
            assert_same(read_field(checkpoint, moment), expected)

    def names_flag(self, names: object) -> str:
        (path := next(self.paths)).write_text(json.dumps(names))
        return f"--names={path}"

    def call(self, *arguments: object) -> tuple[int, str]:
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
            status = cli.main(list(map(str, arguments)))
        self.report = out.getvalue()
        return status, errors.getvalue()

    def convert(self, source: Path, *flags: object) -> Path:
        self.assertEqual(self.call(source, destination := next(self.paths), *flags), (0, ""))
        return destination

    def assert_refused(self, words: str, source: Path, *flags: object) -> None:
        before = set(self.folder.iterdir())
        status, errors = self.call(source, next(self.paths), *flags)
        self.assertEqual(status, 1)
        self.assertRegex(errors, rf"\Aerror: .*{words}.*\n\Z")
        self.assertEqual(set(self.folder.iterdir()), before)

    def resume(self, checkpoint: Path, model: nn.Module, optimizer: Optimizer, **changes: object) -> dict:
        """Takes the steps AFTER in zerocore. The model and the optimizer only give the manifest."""
        if self.program is None:
            self.skipTest("the program torch_resume was not given")
        names = names_of(model, optimizer)
        parameters = [
            {
                "name": name,
                "shape": value.shape,
                "group": next((index for index, group in enumerate(names["groups"]) if name in group), 0),
                "trainable": value.requires_grad,
                "aliases": [alias for alias, first in names["tied"].items() if first == name],
            }
            for name, value in model.named_parameters()
        ]
        task = {"rule": "AdamW", "ranks": 2, "interval": runs.WINDOW, "groups": len(names["groups"])}
        task |= {"parameters": parameters, "load": str(checkpoint), "save": str(next(self.paths))}
        task |= {"steps": [gradients(model, step) for step in AFTER], **changes}
        text = json.dumps(task, default=lambda tensor: tensor.flatten().tolist())
        done = subprocess.run([self.program], input=text, capture_output=True, text=True, timeout=120)
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        return json.loads(done.stdout) | {"saved": Path(task["save"])}

    def assert_weights(self, resumed: dict, expected: Iterable[tuple[str, torch.Tensor]]) -> None:
        found = {name: torch.tensor(values) for name, values in resumed["weights"].items()}
        torch.testing.assert_close(found, {name: value.flatten() for name, value in expected}, **TOLERANCE)

    def assert_continues(self, checkpoint: Path, model: nn.Module, optimizer: Optimizer, **changes: object) -> dict:
        resumed = self.resume(checkpoint, model, optimizer, **changes)
        train(model, optimizer, AFTER)
        self.assert_weights(resumed, model.named_parameters())
        return resumed


def edit_index(folder: Path, **changes: object) -> None:
    """A value may be a function of the old one."""
    index = json.loads((path := folder / "zerocore.index.json").read_bytes())
    del index["checksum"]
    index |= {key: change(index[key]) if callable(change) else change for key, change in changes.items()}
    rest = json.dumps(index).encode()[1:]
    path.write_bytes(b'{"checksum":"%s",%s' % (xxhash.xxh3_64_hexdigest(rest).encode(), rest))


def flip(path: Path, at: int) -> None:
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def read_field(checkpoint: Path, field: str) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(values) for name, values in peer.read_checkpoint(checkpoint, field).items()}


def assert_same(found: object, expected: object) -> None:
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
