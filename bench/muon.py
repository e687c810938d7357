"""Times Muon's step against PyTorch's, or plots the example GPT's loss under Muon, its variants and AdamW."""

import argparse
import json
import statistics
import subprocess
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt
import numpy
import torch
from losses import SEEDS, SMALL_GPT, losses

# The matrices of muon.cpp's benchmarks, and how many rounds to time.
MODELS = {
    "gpt2": (2 * [(2304, 768), (768, 768), (3072, 768), (768, 3072)], 5),
    "llama": (4 * [(4096, 4096)] + [(11008, 4096), (11008, 4096), (4096, 11008)], 1),
}


def compare_speed(program: Path, model: str) -> None:
    """With one thread for each rank. PyTorch is made to multiply in fp32 where zerocore does, for want of bf16."""
    shapes, rounds = MODELS[model]
    torch.set_num_threads(1)
    matrices = [torch.randn(shape, requires_grad=True) for shape in shapes]
    for matrix in matrices:
        matrix.grad = torch.randn_like(matrix)
    optimizer = torch.optim.Muon(matrices)
    ratios: list[list[float]] = []
    for _ in range(rounds):
        flags = [f"--benchmark_filter=muon/{model}", "--benchmark_format=json"]
        ours = json.loads(subprocess.run([program, *flags], stdout=subprocess.PIPE, check=True).stdout)["benchmarks"]
        in_bf16 = ours[0]["bf16"]
        with nullcontext() if in_bf16 else mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            start = time.perf_counter()
            optimizer.step()
            theirs = time.perf_counter() - start
        ratios.append([theirs / run["real_time"] for run in ours])
    for ranks, each in zip(("one rank", "two ranks"), zip(*ratios, strict=True), strict=True):
        speed = f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})"
        print(f"{model} in {'bf16' if in_bf16 else 'fp32'}, {ranks} against torch.optim.Muon: {speed}", flush=True)


def compare_losses(data: Path, plot: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(6.5, 3.5), layout="constrained")
    for name, rule in [
        ("AdamW", "adamw"),
        ("Muon", "muon"),
        ("Muon, polar_express", "polar-express"),
        ("NorMuon", "normuon"),
    ]:
        flags = [*SMALL_GPT, f"--optimizer={rule}", f"--data={data}"]
        runs = numpy.array([losses([*flags, f"--seed={seed}"]) for seed in SEEDS])
        print(f"{name}: final losses {runs[:, -50:].mean(axis=1).round(3)}", flush=True)
        axes.plot(
            numpy.arange(1, 21) * runs.shape[1] / 20, runs.reshape(len(SEEDS), 20, -1).mean(axis=(0, 2)), label=name
        )
    axes.set(xlabel="step", ylabel="loss, in nats per byte", ylim=(None, 3))
    axes.legend()
    figure.savefig(plot, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run --muon", description=__doc__)
    parser.add_argument("--program", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--data", type=Path, help="train on this text, in place of timing the step")
    parser.add_argument("--plot", type=Path, default="muon.svg", help="the picture to write (default: %(default)s)")
    parser.add_argument("--only", choices=MODELS, help="time this model alone. Llama's layer takes minutes")
    given = parser.parse_args()
    if given.data:
        compare_losses(given.data, given.plot)
    else:
        for model in [given.only] if given.only else MODELS:
            compare_speed(given.program, model)


if __name__ == "__main__":
    main()
