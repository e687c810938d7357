"""What a load tells, and the user's data that travels with a checkpoint."""

import io
import json
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from . import _core
from .errors import UsageError

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class LoadResult:
    """What `Optimizer.load` or `load_newest` has loaded."""

    folder: Path
    user_data: Any
    """What the rank of this number saved. A rank that was not there gets rank 0's."""
    saved_ranks: int
    missing: list[str]
    extra: list[str]
    grown: list[str]
    unrestored_policies: list[str]
    skipped: dict[Path, str] = field(default_factory=dict)
    """Newer checkpoints that `load_newest` could not use, and what is wrong with each."""


def load_result(folder: Location, found: _core.LoadResult, rank: int, skipped: dict[Path, str]) -> LoadResult:
    data = decode(found.user_data) if rank < found.saved_ranks else read_user_data(folder)
    return LoadResult(
        Path(folder),
        data,
        found.saved_ranks,
        found.missing,
        found.extra,
        found.grown,
        found.unrestored_policies,
        skipped,
    )


def load_options(given: dict[str, bool]) -> _core.LoadOptions:
    options = _core.LoadOptions()
    for name, value in given.items():
        if not hasattr(options, name):
            raise UsageError(f"{name!r} is not an option of load()")
        setattr(options, name, value)
    return options


def read_user_data(folder: Location, rank: int = 0) -> Any:
    """The `user_data` that one rank saved with a checkpoint."""
    return decode(_core.read_user_data(Path(folder), rank))


def encode(data: Any) -> bytes:
    """Bytes as they are, or JSON, where that gives the value back. Otherwise what torch.save writes."""
    try:
        plain = b"" if data is None else data if isinstance(data, bytes) else json.dumps(data).encode()
        if type(back := decode(plain)) is type(data) and back == data:
            return plain
    except (TypeError, ValueError, RuntimeError):
        pass
    torch.save(data, saved := io.BytesIO())
    try:
        decode(saved.getvalue())
    except pickle.UnpicklingError as error:
        raise UsageError(
            "user_data may hold only tensors, numbers, text and containers: loading runs no code"
        ) from error
    return saved.getvalue()


def decode(data: bytes) -> Any:
    if data.startswith(b"PK\x03\x04") and b"data.pkl" in data[:200]:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    try:
        return json.loads(data.decode()) if data else None
    except ValueError:
        return data
