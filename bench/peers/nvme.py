"""Times a stage-3 step of 2^28 parameters with their state on the disk, under DiskPlacement and under DeepSpeed."""

import argparse
import json
import os
import resource
import statistics
import subprocess
import tempfile
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.ops.adam import DeepSpeedCPUAdam
from peer import MAX_NORM, Unit, whole_step

UNITS, ELEMENTS, STEPS = 16, 1 << 24, 5


def ours(program: Path) -> tuple[float, float]:
    """A step's seconds, and the peak resident bytes."""
    flags = ["--benchmark_filter=stage:3", "--benchmark_format=json"]
    report = json.loads(subprocess.run([program, *flags], stdout=subprocess.PIPE, check=True).stdout)["benchmarks"][0]
    return report["real_time"], report["peak_resident_bytes"]


def theirs(folder: Path) -> tuple[float, float]:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=0, world_size=1)
    on_disk = {"device": "nvme", "nvme_path": str(folder)}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": MAX_NORM,
        "aio": {"block_size": 4 << 20, "queue_depth": 8, "intra_op_parallelism": 2},
        "zero_optimization": {
            "stage": 3,
            "overlap_comm": False,
            "sub_group_size": ELEMENTS,
            "reduce_bucket_size": ELEMENTS,
            "stage3_max_reuse_distance": 0,
            "offload_optimizer": on_disk,
            "offload_param": on_disk | {"buffer_size": ELEMENTS, "max_in_cpu": 0},
        },
    }
    model = torch.nn.Sequential(*(Unit([[ELEMENTS]], torch.bfloat16) for _ in range(UNITS)))
    engine = deepspeed.initialize(model=model, optimizer=DeepSpeedCPUAdam(model.parameters()), config=config)[0]

    def train(x: torch.Tensor) -> None:
        engine.backward(engine(x))
        engine.step()

    step = whole_step(train)
    step()
    return statistics.median(step() for _ in range(STEPS)), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run --nvme", description=__doc__)
    parser.add_argument("--program", type=Path, required=True, help=argparse.SUPPRESS)
    results = {"zerocore": ours(parser.parse_args().program)}
    with tempfile.TemporaryDirectory() as folder:
        results["DeepSpeed"] = theirs(Path(folder))
    for name, (seconds, peak) in results.items():
        print(f"{name}: {seconds:.2f} s a step, at a peak of {peak / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
