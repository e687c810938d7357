"""Names the parameters of an optimizer that knows them only by position. It answers only where one answer fits."""

from collections import defaultdict
from collections.abc import Iterable

from .errors import Refusal, require, some
from .tensors import Shape

Slots = list[Shape | None]  # the shapes of a group's parameters; None for one that has no state yet
Shapes = dict[str, Shape]

ADVICE = "pass --names with a file that lists each group's parameters (see docs/converting.md)"


def by_shape(groups: list[Slots], shapes: Shapes, may_be_in_order: bool) -> list[list[str]]:
    advice = f"If each group follows the model's order, pass --in-order; if not, {ADVICE}"
    advice = advice if may_be_in_order else f"To say which, {ADVICE}"
    having = defaultdict(list)
    for name, shape in shapes.items():
        having[shape].append(name)
    known = [shape for slots in groups for shape in slots if shape is not None]
    for shape in known:
        require(having[shape], f"the optimizer has state of shape {list(shape)}, and the model has no such weight")
        require(
            len(having[shape]) == 1,
            f"the optimizer saved no names, and its state of shape {list(shape)} could belong to any of "
            f"{some(having[shape])}. {advice}",
        )
    # Parameters with no state are interchangeable within a group.
    rest = [name for name, shape in shapes.items() if shape not in known]
    open_groups = [slots for slots in groups if None in slots]
    require(
        not open_groups or [slots.count(None) for slots in open_groups] == [len(rest)],
        f"the optimizer saved no names, and its parameters with no state could be any of {some(rest)}. {advice}",
    )
    return [[rest.pop(0) if shape is None else having[shape][0] for shape in slots] for slots in groups]


def earliest_fit(slots: Iterable[Shape | None], candidates: Iterable[tuple[str, Shape]]) -> list[str]:
    remaining = iter(candidates)
    try:
        return [next(name for name, shape in remaining if slot in (None, shape)) for slot in slots]
    except StopIteration:
        raise Refusal(f"the optimizer's parameters are not in the model's order: {ADVICE}") from None


def by_order(groups: list[Slots], shapes: Shapes) -> list[list[str]]:
    """A group is settled when its earliest fit is also its latest. That leaves fewer candidates for the others."""
    settled: dict[int, list[str]] = {}
    while len(settled) < len(groups):
        taken = {name for names in settled.values() for name in names}
        free = [(name, shape) for name, shape in shapes.items() if name not in taken]
        doubts = []
        for index in (index for index in range(len(groups)) if index not in settled):
            early, late = earliest_fit(groups[index], free), earliest_fit(groups[index][::-1], free[::-1])[::-1]
            if early == late:
                settled[index] = early
                break
            doubts += [f"{a!r} or {b!r}" for a, b in zip(early, late, strict=True) if a != b]
        else:
            raise Refusal(
                f"even in the model's order, one of the optimizer's parameters could be {doubts[0]}: {ADVICE}"
            )
    return [settled[index] for index in range(len(groups))]
