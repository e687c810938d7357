"""Lets programs take steps in turn, since a shared machine's speed drifts.

A contender is given a folder. It reads task.json there, and takes a step for each line of the pipe orders-RANK. It
answers on the pipe `replies`, with a line of its seconds, its peak memory in bytes and its loss, if it has one.
Between steps it sleeps.
"""

import json
import os
import select
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

WARM_UPS = 2
SPINNING = 0.25  # seconds for which the last contender's idle threads may still hold the cores


class Contender:
    def __init__(self, name: str, command: list[str], ranks: int, task: dict[str, Any], **environment: str) -> None:
        self.name = name
        self.peak_bytes = 0
        self.loss = 0.0
        self._folder = tempfile.TemporaryDirectory()
        self._path = Path(self._folder.name)
        (self._path / "task.json").write_text(json.dumps(task))
        self._orders = [self._pipe(f"orders-{rank}") for rank in range(ranks)]
        self._replies = self._pipe("replies")
        with open(self._path / "output", "w") as output:
            self._process = subprocess.Popen(
                [*command, str(self._path)],
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def _pipe(self, name: str) -> int:
        os.mkfifo(self._path / name)
        return os.open(self._path / name, os.O_RDWR)  # which does not wait for the other end

    def step(self, order: str = "step") -> float:
        """The seconds of the slowest rank."""
        time.sleep(SPINNING)
        for pipe in self._orders:
            os.write(pipe, f"{order}\n".encode())
        received = b""
        while received.count(b"\n") < len(self._orders):
            if select.select([self._replies], [], [], 1)[0]:
                received += os.read(self._replies, 4096)
            elif self._process.poll() is not None:
                raise RuntimeError(f"{self.name} failed:\n{(self._path / 'output').read_text()[-4000:]}")
        replies = [line.split() for line in received.splitlines()]
        self.peak_bytes = max(int(peak) for _, peak, _ in replies)
        self.loss = float(replies[0][2])
        return max(float(seconds) for seconds, _, _ in replies)

    def __enter__(self) -> "Contender":
        return self

    def __exit__(self, *failure: object) -> None:
        for pipe in [*self._orders, self._replies]:
            os.close(pipe)
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.send_signal(signal.SIGTERM)
            self._process.wait()
        self._folder.cleanup()


def warm_up(contenders: list[Contender]) -> None:
    for contender in contenders * WARM_UPS:
        contender.step()


def race(ours: list[Contender], peers: list[Contender], rounds: int) -> dict[str, float]:
    """For each of ours, the median over the rounds of the faster peer's time divided by its own."""
    everyone = [*peers, *ours]
    times = [{contender.name: contender.step() for contender in everyone} for _ in range(rounds)]
    medians = {contender.name: statistics.median(one[contender.name] for one in times) for contender in everyone}
    print("  seconds:", ", ".join(f"{name} {seconds:.3f}" for name, seconds in medians.items()), flush=True)
    faster = min((peer.name for peer in peers), key=lambda name: medians[name])
    return {each.name: statistics.median(one[faster] / one[each.name] for one in times) for each in ours}
