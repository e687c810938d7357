"""Whole training steps of one model on one device, for zerocore and for each peer.

An order is `step` or `update`. A contender then takes two steps on the same tokens, since an idle GPU slows its clocks.
It times the second: all of it, or only from the end of its backward pass. It replies with the loss too.
"""

import importlib.util
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from race import Contender
from report import Row

PEERS = ["autocast", "FSDP2", "DeepSpeed"]
BATCHES = {"batch": 8, "length": 1024}
GPT2 = {"llama": False, "vocabulary": 50257, "width": 768, "hidden": 3072, "layers": 12, "heads": 12, "kv_heads": 12}
LLAMA = {"llama": True, "vocabulary": 128256, "width": 2048, "hidden": 8192, "layers": 16, "heads": 32, "kv_heads": 8}
MODELS = {"GPT-2 124M": GPT2 | BATCHES, "Llama 3.2 1B": LLAMA | BATCHES | {"batch": 2}}
LOSS_TOLERANCE = 0.02  # between precisions, after one update


def compare(program: Path, name: str, task: dict[str, Any], rounds: int) -> Iterator[Row]:
    """zerocore races one peer at a time, so that two models fit the GPU."""
    speeds: dict[str, dict[str, float]] = {"step": {}, "update": {}}
    memory: dict[str, float] = {}
    with Contender("zerocore", [str(program), "zerocore"], 1, task) as ours:
        ours.step()
        loss = ours.loss
        for peer_name in PEERS:
            if peer_name == "DeepSpeed" and importlib.util.find_spec("deepspeed") is None:
                print("  SKIPPED: DeepSpeed is not installed", flush=True)
                continue
            command = [sys.executable, str(Path(__file__).with_name("trainer.py")), peer_name]
            with Contender(peer_name, command, 1, task) as peer:
                peer.step()
                if not abs(peer.loss - loss) <= LOSS_TOLERANCE * loss:
                    raise RuntimeError(f"{peer_name}'s loss is {peer.loss} and zerocore's {loss}: their work differs")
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
