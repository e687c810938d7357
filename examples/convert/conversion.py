"""Picks the direction, and makes the result appear whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from . import checkpoint, exporting, importing, sources, torch_file, zero
from .errors import require
from .options import Options, read_names

TORCH_FLAGS = ["weights", "model_key", "optimizer_key", "in_order"]
IMPORT_FLAGS = [*TORCH_FLAGS, "strip_prefix", "rule", "ignore_setting"]


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_absent(destination: Path) -> None:
    require(not os.path.lexists(destination), f"{destination} exists, and is never replaced: choose another name")


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Gives a path in a scratch folder. What is written there becomes the destination, durably."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".convert-", destination.parent) as scratch:
        yield (result := Path(scratch, "result"))
        for path in [*result.glob("*"), result]:
            sync(path)
        try:
            os.link(result, destination)  # unlike a rename, it cannot replace a file that has appeared meanwhile
        except OSError:  # a folder, or a file system without links
            require_absent(destination)
            result.rename(destination)
    sync(destination.parent)


def refuse_flags(options: Options, flags: list[str], kind: str) -> None:
    for flag in flags:
        require(not getattr(options, flag), f"--{flag.replace('_', '-')} does not apply to {kind}")


def convert(options: Options) -> list[str]:
    """Returns the lines of a report."""
    source, destination = options.source, options.destination
    require(source.exists(), f"{source} does not exist")
    require_absent(destination)
    torch.set_num_threads(1)  # blocks are too small to share out
    if (source / checkpoint.INDEX).exists():
        refuse_flags(options, IMPORT_FLAGS, "a zerocore checkpoint")
        run = checkpoint.load(source)
        saved, report = exporting.to_state_dicts(run, read_names(options.names))
        with staged(destination) as result:
            torch_file.save(saved, result)
    else:
        if folder := zero.tag_folder(source):
            refuse_flags(options, TORCH_FLAGS, "a DeepSpeed folder")
        run, report = importing.to_run(zero.load(folder) if folder else sources.load(options), options)
        with staged(destination) as result:
            checkpoint.save(run, result, result.parent)
    elements = sum(parameter.weight.numel for parameter in run.parameters.values())
    scale = f", at a loss scale of {run.scaler['scale']:g}" if "scale" in run.scaler else ""
    return [*report, f"Wrote {destination}: {len(run.parameters)} parameters of {elements:,} elements in all{scale}"]
