"""ZeRO sharding and mixed precision for any torch.nn.Module. Start at `Optimizer`."""

import torch

from . import _built

if torch.__version__ != _built.TORCH:  # Loading the extension would fail on a missing symbol, or crash later.
    raise ImportError(
        f"zerocore was built for PyTorch {_built.TORCH}, but this is {torch.__version__}: build it again, with "
        "pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps"
    )

from ._core import BackgroundSave, DeepSpeedFile
from .checkpoints import LoadResult, read_user_data
from .declarations import Part
from .errors import CheckpointError, CommError, DiskError, Error, OutOfMemory, TrainingStalled, UsageError
from .optimizer import Optimizer
from .step_result import StepResult

__version__ = _built.VERSION
__all__ = [
    "BackgroundSave",
    "CheckpointError",
    "CommError",
    "DeepSpeedFile",
    "DiskError",
    "Error",
    "LoadResult",
    "Optimizer",
    "OutOfMemory",
    "Part",
    "StepResult",
    "TrainingStalled",
    "UsageError",
    "read_user_data",
]
