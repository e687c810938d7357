"""A training run, as other systems save it and as zerocore does."""

from dataclasses import dataclass, field

from .options import Names
from .tensors import Lazy

Fields = dict[str, float]  # as in the checkpoint format: a bool or an int stays one


@dataclass
class Foreign:
    """A model's state dict and an optimizer's, with whole tensors."""

    origin: str  # for the report
    weights: dict[str, Lazy]
    groups: list[dict]
    state: dict[str, dict]  # by str() of an entry of a group's "params"
    scaler: Fields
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


@dataclass
class Run:
    moments: list[str]
    groups: list[Fields]
    parameters: dict[str, Parameter]
    scaler: Fields
    buffers: dict[str, Lazy]
    has_average: bool = False
