"""Measures zerocore against PyTorch, FSDP2 and DeepSpeed, prints a table and draws a chart."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import link
from compare import on_two_cpu_ranks, whole_steps
from race import Contender, race, warm_up
from report import Row, draw_chart, print_table

HERE = Path(__file__).resolve().parent
DEFAULT, NARROW, TCP = "default", "16-bit sums", "loopback TCP"
VARIANTS = [DEFAULT, NARROW, "f16", "8-bit moments", *(["AVX2"] if platform.machine() == "x86_64" else [])]
AT_ONCE = 3  # of ours beside the peers, so that all fit in 20 GB

ONE_TENSOR = [[[2**27]]]
WIDTH = 768
NORM = [[WIDTH], [WIDTH]]
DENSE = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
BLOCK = 2 * NORM + [shape for inputs, outputs in DENSE for shape in ([inputs, outputs], [outputs])]
GPT2 = [[[50257, WIDTH], [1024, WIDTH]], *12 * [BLOCK], NORM]

KEEP_PAGES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
OVER_TCP = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}


@dataclass
class Course:
    """A workload, and how to start each side on it."""

    program: Path
    units: list[list[list[int]]]
    ranks: int = 1
    stage: int = 2
    device: str = "cpu"
    lean: bool = False

    def _start(self, name: str, command: list[str], environment: dict[str, str]) -> Contender:
        task = {"units": self.units, "stage": self.stage, "device": self.device, "lean": self.lean}
        command = [*command, name]
        if self.ranks > 1:
            command = ["mpiexec", "-n", str(self.ranks), *command]
            environment = environment | {"OMP_NUM_THREADS": "1"}
        return Contender(name, command, self.ranks, task, **environment)

    def ours(self, variant: str) -> Contender:
        return self._start(variant, [str(self.program)], OVER_TCP if variant == TCP else {})

    def peer(self, name: str, malloc: dict[str, str]) -> Contender:
        return self._start(name, [sys.executable, str(HERE / "peer.py")], malloc)

    def run(self, peers: list[str], variants: list[str], rounds: int) -> tuple[dict[str, float], dict[str, int]]:
        """The speed of each variant as a multiple of the faster peer's, and its peak memory."""
        speeds: dict[str, float] = {}
        peaks: dict[str, int] = {}
        with ExitStack() as outer:
            theirs = [outer.enter_context(self.peer(name, KEEP_PAGES)) for name in peers]
            warm_up(theirs)
            for first in range(0, len(variants), AT_ONCE):
                with ExitStack() as inner:
                    ours = [inner.enter_context(self.ours(variant)) for variant in variants[first : first + AT_ONCE]]
                    warm_up(ours)
                    speeds |= race(ours, theirs, rounds)
                    peaks |= {each.name: each.peak_bytes for each in ours}
        return speeds, peaks

    def peak_of(self, name: str) -> int:
        with replace(self, lean=True).peer(name, {}) as peer:
            warm_up(2 * [peer])
            return peer.peak_bytes


def one_rank(programs: Path, rounds: int) -> Iterator[Row]:
    speeds, _ = Course(programs / "contender", ONE_TENSOR).run(["PyTorch", "DeepSpeed"], VARIANTS, 3 * rounds)
    yield Row("One rank: speed against fused AdamW or CPUAdam", speeds, 2, NARROW)


def on_gpu(programs: Path, rounds: int) -> Iterator[Row]:
    course = Course(programs / "cuda" / "cuda_contender", ONE_TENSOR, device="cuda")
    speeds, _ = course.run(["PyTorch"], VARIANTS[:2], rounds)
    yield Row("One tensor: speed against fused AdamW", speeds, 1.5, DEFAULT)
    yield from whole_steps(programs / "training" / "torch_contender", rounds)


def two_ranks(programs: Path, rounds: int) -> Iterator[Row]:
    peers = ["FSDP2", "DeepSpeed"]
    for stage in [2, 3]:
        course = Course(programs / "contender", GPT2, ranks=2, stage=stage)
        speeds, peaks = course.run(peers, [*VARIANTS, TCP], rounds)
        yield Row(f"Stage {stage}, no matrix products: speed against FSDP2 or DeepSpeed", speeds, 5, NARROW)
        peaks |= {name: course.peak_of(name) for name in peers}
        print("  peak MB:", ", ".join(f"{name} {peak / 1e6:.0f}" for name, peak in peaks.items()), flush=True)
        leaner = min(peaks.pop(name) for name in peers)
        shares = {name: peak / leaner for name, peak in peaks.items()}
        yield Row(f"Stage {stage}, no activations: peak memory against the leaner", shares, 0.55, NARROW, at_most=True)


def from_python(rounds: int) -> Iterator[Row]:
    for stage in [2, 3]:
        course = Course(HERE, GPT2, ranks=2, stage=stage)
        with ExitStack() as stack:
            ours, *peers = everyone = [
                stack.enter_context(course.peer(name, KEEP_PAGES)) for name in ["zerocore", "FSDP2", "DeepSpeed"]
            ]
            warm_up(everyone)
            speed = race([ours], peers, rounds)[ours.name]
        yield Row(f"Stage {stage}, no matrix products: speed against FSDP2 or DeepSpeed", {"bf16": speed}, 3, "bf16")
    yield from on_two_cpu_ranks(None, "f32", rounds)


def on_a_slow_link(rounds: int) -> Iterator[Row]:
    with link.two_hosts() as hosts, ExitStack() as stack:
        on_own_host = ["sh", "-c", f'exec ip netns exec {hosts[0][:-1]}"$OMPI_COMM_WORLD_RANK" "$@"', "-"]

        def start(name: str, program: str, bits: int = 0) -> Contender:
            command = ["mpiexec", "-n", "2", *on_own_host, sys.executable, str(HERE / "peer.py"), program]
            task = {"units": GPT2, "stage": 2, "device": "cpu", "lean": False, "bits": bits}
            environment = KEEP_PAGES | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": link.DEVICE}
            return stack.enter_context(Contender(name, command, 2, task, **environment))

        exact = start("exact", "zerocore")
        others = [start(f"{bits} bits", "zerocore", bits) for bits in (8, 4)]
        others += [start(name, name) for name in ("FSDP2", "DeepSpeed")]
        warm_up([exact, *others])
        speeds = race(others, [exact], rounds)
    yield Row("Stage 2 at 1 Gbit/s, no matrix products: speed against exact transfers", speeds, 3, "4 bits")


def counters(programs: Path, counter: str, names: dict[str, str]) -> dict[str, float]:
    """A counter of each variant's benchmark in step.cpp."""
    pattern = "|".join(f"^{name}/iterations" for name in names.values())
    command = [str(programs / "step_bench"), f"--benchmark_filter={pattern}", "--benchmark_format=json"]
    runs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["benchmarks"]
    found = {run["name"].split("/iterations")[0]: run[counter] for run in runs}
    return {variant: found[name] for variant, name in names.items() if name in found}


def limit(programs: Path, rounds: int) -> Iterator[Row]:
    names = ["step/bf16/fp32_sums", "step/bf16", "step/f16", "step/bf16/CompactMoments", "step/bf16/fp32_sums/avx2"]
    shares = counters(programs, "share_of_limit", dict(zip(VARIANTS, names, strict=False)))
    yield Row("One rank: speed against the streaming loop", shares, 1.05, DEFAULT)


def small_parameters(programs: Path, rounds: int) -> Iterator[Row]:
    names = ["small_parameters/bf16/fp32_sums", "small_parameters/bf16"]
    speeds = counters(programs, "relative_speed", dict(zip(VARIANTS, names, strict=False)))
    times = {variant: 1 / speed for variant, speed in speeds.items()}
    yield Row("10,000 small parameters: time against one large", times, 2, NARROW, at_most=True)


def example(programs: Path, rounds: int) -> Iterator[Row]:
    def tokens_per_second(stage: int) -> float:
        command = [str(HERE.parents[1] / "examples/run"), f"--stage={stage}", "--steps=100", "--sample=0"]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        rows = re.findall(r"^ *\d+/\d+(?: +\S+){3} +([\d,]+)", output, re.MULTILINE)
        return statistics.median(int(row.replace(",", "")) for row in rows)

    share = statistics.median(tokens_per_second(3) / tokens_per_second(0) for _ in range(rounds))
    yield Row("The example GPT: stage 3 against stage 0", {DEFAULT: share}, 0.9, DEFAULT)


def main() -> None:
    parts = {part.__name__: part for part in [one_rank, limit, two_ranks, example, small_parameters]}
    parser = argparse.ArgumentParser(prog="bench/run --peers", description=__doc__)
    parser.add_argument(
        "--gpu", action="store_true", help="measure the update and whole training steps on a GPU instead"
    )
    parser.add_argument(
        "--whole-steps", choices=["bf16", "f32"], help="measure whole training steps on 2 CPU ranks instead"
    )
    parser.add_argument("--python", action="store_true", help="measure the Python package on 2 CPU ranks instead")
    parser.add_argument("--link", action="store_true", help="measure quantised transfers at 1 Gbit/s instead, as root")
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts), help="measure only these parts")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=5, help="default: 5")
    parser.add_argument("--chart", type=Path, help="where to draw the chart (default: in the build folder)")
    flags = parser.parse_args()
    programs = Path(os.environ["ZEROCORE_BENCH_PROGRAMS"])

    rows: list[Row] = []
    if flags.python:
        rows += from_python(flags.rounds)
    elif flags.link:
        rows += on_a_slow_link(flags.rounds)
    elif flags.whole_steps:
        rows += on_two_cpu_ranks(programs / "training" / "torch_contender", flags.whole_steps, flags.rounds)
    else:
        for part in [on_gpu] if flags.gpu else [parts[name] for name in flags.only]:
            print(f"Measuring {part.__name__}", flush=True)
            rows += part(programs, flags.rounds)
    print_table(rows)
    chart = flags.chart or programs / "peers.svg"
    draw_chart(rows, chart)
    print(f"\nThe chart is in {chart}")


if __name__ == "__main__":
    try:
        main()
    except (RuntimeError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
