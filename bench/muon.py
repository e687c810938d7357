"""Times Muon's step on one layer of GPT-2 against PyTorch's, and plots the example GPT's loss under Muon and AdamW."""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt
import numpy
import torch
from storages import SEEDS, losses

SHAPES = ((2304, 768), (768, 768), (3072, 768), (768, 3072))
ROUNDS = 5


def our_seconds(program: Path) -> float:
    flags = ["--benchmark_filter=ranks:1/layers:1/", "--benchmark_format=json"]
    report = subprocess.run([program, *flags], stdout=subprocess.PIPE, check=True).stdout
    return json.loads(report)["benchmarks"][0]["real_time"]


def compare_speed(program: Path) -> None:
    """PyTorch multiplies in bf16, which is slow on a CPU that lacks it, so it is also timed without that cast."""
    matrices = [torch.randn(shape, requires_grad=True) for shape in SHAPES]
    for matrix in matrices:
        matrix.grad = torch.randn_like(matrix)
    optimizer = torch.optim.Muon(matrices)

    def their_seconds() -> float:
        start = time.perf_counter()
        optimizer.step()
        return time.perf_counter() - start

    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
        their_seconds()
        ratios = [their_seconds() / our_seconds(program) for _ in range(ROUNDS)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"Speed against torch.optim.Muon, made to use fp32: {statistics.median(ratios):.2f} ({spread})", flush=True)
    print(f"Speed against torch.optim.Muon as it is, in one step: {their_seconds() / our_seconds(program):.2f}")


def compare_losses(data: Path, plot: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(6.5, 3.5), layout="constrained")
    for name in ("AdamW", "Muon"):
        flags = ["--steps=1000", f"--optimizer={name.lower()}", f"--data={data}"]
        runs = numpy.array([losses([*flags, f"--seed={seed}"]) for seed in SEEDS])
        print(f"{name}: final losses {runs[:, -100:].mean(axis=1).round(3)}", flush=True)
        axes.plot(numpy.arange(25, 1001, 25), runs.reshape(len(SEEDS), 40, -1).mean(axis=(0, 2)), label=name)
    axes.set(xlabel="step", ylabel="loss, in nats per byte", ylim=(None, 3))
    axes.legend()
    figure.savefig(plot, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run --muon", description=__doc__)
    parser.add_argument("--program", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--data", type=Path, help="train on this text, in place of timing the step")
    parser.add_argument("--plot", type=Path, default="muon.svg", help="the picture to write (default: %(default)s)")
    given = parser.parse_args()
    if given.data:
        compare_losses(given.data, given.plot)
    else:
        compare_speed(given.program)


if __name__ == "__main__":
    main()
