"""Picks the direction, and makes the result appear whole or not at all."""

import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from . import checkpoint, exporting, finite, importing, index, runs, saved_rules, sources, torch_file, versions, zero
from .errors import require, some
from .losses import require_allowed
from .options import Options

TORCH_FLAGS = ["weights", "model_key", "optimizer_key", "average_key", "in_order"]
IMPORT_FLAGS = [*TORCH_FLAGS, "strip_prefix"]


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


def summary(saved: dict, what: str, options: Options) -> str:
    elements = sum(math.prod(entry["shape"]) for entry in saved["parameters"].values())
    scale = saved["policies"].get("Scaler", {}).get("scale")
    sizes = f"{len(saved['parameters'])} parameters of {elements:,} elements in all"
    return f"Wrote {options.destination}, {what}: {sizes}" + (f", at a loss scale of {float(scale):g}" if scale else "")


def write_checkpoint(saved: checkpoint.Checkpoint, folder: Path, options: Options) -> list[str]:
    version = options.format_version or index.VERSION
    report = require_allowed(versions.losses(saved.index, version), f"format version {version}", options)
    checkpoint.write(saved if options.allow_non_finite else finite.checkpoint(saved), version, folder)
    return [*report, summary(saved.index, f"in format version {version}", options)]


def read_checkpoint(options: Options) -> checkpoint.Checkpoint:
    saved = checkpoint.read(options.source)
    named = [name for name, entry in saved.index["parameters"].items() if "checksums" in entry]
    require(
        not named or options.format_version == index.VERSION,
        f"{options.source} holds only the checksums of {some(named)}: load it, and save it again with the base weights",
    )
    return checkpoint.Checkpoint(saved_rules.with_stated(saved.index, options), saved.files)


def to_zerocore(options: Options) -> list[str]:
    if folder := zero.tag_folder(options.source):
        refuse_flags(options, TORCH_FLAGS, "a DeepSpeed folder")
    run, report = importing.to_run(zero.load(folder, options) if folder else sources.load(options), options)
    with staged(options.destination) as result:
        return report + write_checkpoint(runs.to_checkpoint(run, result.parent), result, options)


def to_version(options: Options) -> list[str]:
    refuse_flags(options, [*IMPORT_FLAGS, "names", "ignore_setting"], "a change of --format-version")
    saved = read_checkpoint(options)
    report = [f"Read a zerocore checkpoint of format version {saved.index['version']}"]
    if options.format_version == 1:
        saved = versions.without_parts(saved)
    with staged(options.destination) as result:
        return report + write_checkpoint(saved, result, options)


def to_pytorch(options: Options) -> list[str]:
    refuse_flags(options, IMPORT_FLAGS, "a zerocore checkpoint")
    saved = read_checkpoint(options)
    state_dicts, report = exporting.to_state_dicts(saved, options)
    with staged(options.destination) as result:
        torch_file.save(state_dicts, result)
    return [*report, summary(saved.index, "for torch.load", options)]


def convert(options: Options) -> list[str]:
    """Returns the lines of a report."""
    require(options.source.exists(), f"{options.source} does not exist")
    require_absent(options.destination)
    torch.set_num_threads(1)  # blocks are too small to share out
    if not (options.source / index.NAME).exists():
        return to_zerocore(options)
    return to_version(options) if options.format_version else to_pytorch(options)
