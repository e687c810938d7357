"""Resumes from a checkpoint-N folder, whether zerocore, DeepSpeed or the stock Trainer wrote it."""

import shutil
from collections.abc import Collection
from pathlib import Path

import torch

from .. import _core
from ..errors import CheckpointError, some
from ..optimizer import Optimizer

STATE = "zerocore"  # the folder inside checkpoint-N


def resume(optimizer: Optimizer, folder: Path, scratch: Path, decayed: Collection[str]) -> bool:
    """Collective. False if the folder holds only weights.

    `scratch` is a path that all ranks can see, and `decayed` names the first of the stock Trainer's two groups.
    """
    if (folder / STATE).is_dir():
        optimizer.load(folder / STATE)
    elif (folder / "latest").is_file() or any(folder.glob("global_step*")):
        from_deepspeed(optimizer, folder, scratch)
    else:
        optimizer.import_weights(folder)
        if not (folder / "optimizer.pt").is_file():
            return False
        from_stock_trainer(optimizer, folder, decayed)
    return True


def from_stock_trainer(optimizer: Optimizer, folder: Path, decayed: Collection[str]) -> None:
    saved = torch.load(folder / "optimizer.pt", map_location="cpu", weights_only=True, mmap=True)
    rules = optimizer.rules
    names = {id(parameter): name for name, parameter in optimizer.model.named_parameters() if name in rules}
    halves = [[key for key, name in names.items() if (name in decayed) == decays] for decays in (True, False)]
    if len(optimizer.param_groups) != 2 and [len(group["params"]) for group in saved["param_groups"]] == list(
        map(len, halves)
    ):
        # A DeepSpeed file's optimizer has other groups, and its own settings.
        numbers = {key: number for number, key in enumerate(halves[0] + halves[1])}
        saved["param_groups"] = [
            {"params": [numbers.get(id(p)) for p in group["params"]]} for group in optimizer.param_groups
        ]
    optimizer.load_state_dict(saved)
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
        optimizer.barrier()
    finally:
        if optimizer.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
    if lacking := sorted(optimizer.rules.keys() & missing):
        raise CheckpointError(f"{str(folder)!r} does not fit the model: it lacks {some(lacking)}")
