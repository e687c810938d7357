"""A training run, as other systems save it and as zerocore does."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .options import Names
from .scalers import Scaler
from .tensors import Lazy

AVERAGE = "weight_average"  # its name in a rank's file, and in the file for PyTorch
Fields = dict[str, float]  # as in the checkpoint format: a bool or an int stays one


@dataclass
class Foreign:
    """A model's state dict and an optimizer's, with whole tensors."""

    origin: str  # for the report
    weights: dict[str, Lazy]
    groups: list[dict]
    state: dict[str, dict]  # by str() of an entry of a group's "params"
    scaler: Scaler
    average: dict[str, Lazy] | None = None
    left_out: list[str] = field(default_factory=list)  # what else the files have
    names: Names = field(default_factory=Names)
    keeps_order: bool = False  # whether `weights` is in the model's order
    copies_ties: bool = False  # whether tied weights were saved once under each name


@dataclass
class Parameter:
    weight: Lazy
    trainable: bool = False
    group: int = 0
    steps: int = 0
    moments: dict[str, Lazy] = field(default_factory=dict)
    frozen: bool = False
    average: Lazy | None = None

    def tensors(self) -> dict[str, Lazy]:
        return {"weight": self.weight, **self.moments, **({AVERAGE: self.average} if self.average else {})}


@dataclass
class Run:
    rules: list[str | None]  # of each group; None if unknown
    moments: list[str]
    groups: list[Fields]
    parameters: dict[str, Parameter]
    scaler: Fields
    buffers: dict[str, Lazy]
    user_data: Sequence[Lazy] = ()  # of each rank, unless there is none besides the buffers

    @property
    def has_average(self) -> bool:
        return any(parameter.average for parameter in self.parameters.values())
