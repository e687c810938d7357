"""Resumes from a checkpoint-N folder, whether zerocore, DeepSpeed or the stock Trainer wrote it."""

import shutil
from pathlib import Path

import torch

from .. import _core
from ..errors import CheckpointError, some
from ..optimizer import Optimizer

STATE = "zerocore"  # the folder inside checkpoint-N


def resume(optimizer: Optimizer, folder: Path, scratch: Path) -> bool:
    """Collective. False if the folder holds only weights. `scratch` is a path that all ranks can see."""
    if (folder / STATE).is_dir():
        optimizer.load(folder / STATE)
    elif (folder / "latest").is_file() or any(folder.glob("global_step*")):
        from_deepspeed(optimizer, folder, scratch)
    else:
        optimizer.import_weights(folder)
        if not (folder / "optimizer.pt").is_file():
            return False
        from_stock_trainer(optimizer, folder)
    return True


def from_stock_trainer(optimizer: Optimizer, folder: Path) -> None:
    optimizer.load_state_dict(torch.load(folder / "optimizer.pt", map_location="cpu", weights_only=True, mmap=True))
    progress = optimizer._native.progress()
    if (folder / "scaler.pt").is_file() and (scaler := progress.policies.get("Scaler")):
        scaler["scale"] = float(torch.load(folder / "scaler.pt", weights_only=True)["scale"])
        policies = progress.policies | {"Scaler": scaler}
        optimizer._native.restore_progress(_core.Progress(policies, progress.seed, progress.applied_steps, 0), {})


def from_deepspeed(optimizer: Optimizer, folder: Path, scratch: Path) -> None:
    def convert() -> None:
        from ..convert import cli, conversion

        shutil.rmtree(scratch, ignore_errors=True)
        rules = {rule.lower(): rule for rule in cli.RULES}
        conversion.convert(
            cli.parse([f"--rule={rules[optimizer.param_groups[0]['rule']]}", "--", str(folder), str(scratch)], "")
        )

    try:
        optimizer._attachment.on_rank_0("converting DeepSpeed's checkpoint", convert)
        # Under PEFT, DeepSpeed leaves the frozen weights out.
        missing = optimizer.load(scratch, allow_missing=True, keep_group_settings=True).missing
    finally:
        if optimizer.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
    if lacking := [name for name in missing if name in optimizer.rules]:
        raise CheckpointError(f"{str(folder)!r} does not fit the model: it lacks {some(lacking)}")
