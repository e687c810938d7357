"""Whole training steps of one model, for zerocore and for each peer.

An order is `step` or `update`. A contender then takes a step, and times all of it, or only from the end of its backward
pass. It replies with the loss too. On a GPU an untimed step goes first, since an idle one slows its clocks.
"""

import importlib.util
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from race import Contender, race, warm_up
from report import Row

PEERS = ["autocast", "FSDP2", "DeepSpeed"]
BATCHES = {"batch": 8, "length": 1024}
GPT2 = {"llama": False, "vocabulary": 50257, "width": 768, "hidden": 3072, "layers": 12, "heads": 12, "kv_heads": 12}
LLAMA = {"llama": True, "vocabulary": 128256, "width": 2048, "hidden": 8192, "layers": 16, "heads": 32, "kv_heads": 8}
MODELS = {"GPT-2 124M": GPT2 | BATCHES, "Llama 3.2 1B": LLAMA | BATCHES | {"batch": 2}}
DISTILGPT2 = GPT2 | {"layers": 6, "batch": 2, "length": 128}
LOSS_TOLERANCE = 0.02  # between precisions, after one update


def command_of(peer: str) -> list[str]:
    return [sys.executable, str(Path(__file__).with_name("trainer.py")), peer]


def require_same_loss(peer: Contender, loss: float) -> None:
    if not abs(peer.loss - loss) <= LOSS_TOLERANCE * loss:
        raise RuntimeError(f"{peer.name}'s loss is {peer.loss} and zerocore's {loss}: their work differs")


def compare(program: Path, name: str, task: dict[str, Any], rounds: int) -> Iterator[Row]:
    """zerocore races one peer at a time, so that two models fit the GPU."""
    speeds: dict[str, dict[str, float]] = {"step": {}, "update": {}}
    memory: dict[str, float] = {}
    with Contender("zerocore", [str(program), "zerocore"], 1, task) as ours:
        warm_up([ours])
        loss = ours.loss
        for peer_name in PEERS:
            if peer_name == "DeepSpeed" and importlib.util.find_spec("deepspeed") is None:
                print("  SKIPPED: DeepSpeed is not installed", flush=True)
                continue
            with Contender(peer_name, command_of(peer_name), 1, task) as peer:
                warm_up([peer])
                require_same_loss(peer, loss)
                for order, ratios in speeds.items():
                    times = [(ours.step(order), peer.step(order)) for _ in range(rounds)]
                    ratios[peer_name] = statistics.median(theirs / own for own, theirs in times)
                    own, theirs = (1e3 * statistics.median(each) for each in zip(*times, strict=True))
                    print(f"  {name}, ms for each {order}: zerocore {own:.2f}, {peer_name} {theirs:.2f}", flush=True)
                memory[peer_name] = ours.peak_bytes / peer.peak_bytes
                print(f"  peak MB: zerocore {ours.peak_bytes / 1e6:.0f}, {peer_name} {peer.peak_bytes / 1e6:.0f}")

    for order, work, target in [("step", "a whole step", 1), ("update", "the optimizer's part", 1.5)]:
        yield Row(f"{name}: speed of {work}", speeds[order], target, min(speeds[order], key=speeds[order].__getitem__))
    yield Row(f"{name}: peak memory", memory, at_most=True)


def whole_steps(program: Path, rounds: int) -> Iterator[Row]:
    for name, shape in MODELS.items():
        yield from compare(program, name, {"shape": shape, "device": "cuda", "rate": 1e-4}, rounds)


def on_two_cpu_ranks(program: Path | None, precision: str, rounds: int) -> Iterator[Row]:
    """Without a program, zerocore's side is the Python package."""
    commands = {"zerocore": [str(program), "zerocore"] if program else command_of("zerocore")} | {
        peer: command_of(peer) for peer in PEERS[1:]
    }
    for stage in [2, 3]:
        task = {"shape": DISTILGPT2, "device": "cpu", "rate": 1e-4, "stage": stage, "precision": precision}
        with ExitStack() as stack:
            ours, *peers = everyone = [
                stack.enter_context(Contender(name, ["mpiexec", "-n", "2", *command], 2, task, OMP_NUM_THREADS="1"))
                for name, command in commands.items()
            ]
            warm_up(everyone)
            for peer in peers:
                require_same_loss(peer, ours.loss)
            speed = race([ours], peers, rounds)[ours.name]
        print("  peak MB:", ", ".join(f"{each.name} {each.peak_bytes / 1e6:.0f}" for each in everyone), flush=True)
        memory = ours.peak_bytes / min(peer.peak_bytes for peer in peers)
        yield Row(f"distilgpt2, stage {stage}: speed of a whole step against the faster", {precision: speed})
        yield Row(f"distilgpt2, stage {stage}: peak memory against the leaner", {precision: memory}, at_most=True)
