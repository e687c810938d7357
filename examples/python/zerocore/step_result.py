"""What `step` returns."""

from functools import cached_property
from typing import Any, NamedTuple

from . import _core


class Found(NamedTuple):
    outcome: str
    grad_norm: float
    loss_scale: float
    non_finite: list[str]
    without_gradient: list[str]


class StepResult:
    """What a step found and did. It is the same on all ranks. On a GPU, reading it may wait for the step."""

    def __init__(self, report: _core.StepReport) -> None:
        self._report = report

    @cached_property
    def _found(self) -> Found:
        return Found(*self._report.read())

    @property
    def outcome(self) -> str:
        """One of "applied", "overflowed", "vetoed" and "discarded"."""
        return self._found.outcome

    @property
    def applied(self) -> bool:
        return self.outcome == "applied"

    @property
    def grad_norm(self) -> float:
        """Unscaled, and before clipping. It is infinite if the step overflowed."""
        return self._found.grad_norm

    @property
    def loss_scale(self) -> float:
        return self._found.loss_scale

    @property
    def non_finite(self) -> list[str]:
        """The parameters whose gradients held an infinity or a NaN."""
        return self._found.non_finite

    @property
    def without_gradient(self) -> list[str]:
        """The trainable parameters to which no rank gave a gradient. They were left as they were."""
        return self._found.without_gradient

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StepResult) and self._found == other._found

    def __getstate__(self) -> dict[str, Any]:
        return {"_found": self._found}

    def __repr__(self) -> str:
        return "StepResult" + repr(self._found).removeprefix("Found")
