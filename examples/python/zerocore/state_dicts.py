"""The optimizer's whole state as torch.optim lays it out, with the masters and the loss scale besides."""

from typing import Any

import torch

from . import _core
from .attachment import Attachment
from .errors import UsageError, some
from .groups import Group

PROGRESS = ("policies", "seed", "applied_steps", "futile_skips")


def trainable_by_index(attachment: Attachment, groups: list[Group]) -> dict[int, str]:
    names = {id(parameter): name for name, parameter in attachment.parameters.items()}
    members = enumerate(names.get(id(parameter)) for group in groups for parameter in group["params"])
    return {index: name for index, name in members if name is not None and name in attachment.trainable}


def fields_of(attachment: Attachment, name: str) -> dict[str, int]:
    """Fp32 weights are their own masters, and are the model's to save, if it has them whole and exact."""
    fields = {moment: number for number, moment in enumerate(attachment.core.moments(name))}
    if (
        attachment.parameters[name].dtype != torch.float32
        or attachment.core.weight_bits
        or attachment.declared.divide_the_model
    ):
        fields = {"master": _core.MASTER} | fields
    return fields | ({"average": _core.AVERAGE} if attachment.core.has_average else {})


def shapes_of(attachment: Attachment, name: str) -> dict[str, torch.Size]:
    """Of all that a state dict may hold for a parameter."""
    whole = attachment.declared.whole_shape(name, attachment.parameters[name])
    shapes = dict.fromkeys(("master", "average", *attachment.core.moments(name)), whole)
    return shapes | ({of_rows[0]: torch.Size(of_rows[1:])} if (of_rows := attachment.core.row_moment(name)) else {})


def gather(attachment: Attachment, groups: list[Group]) -> dict[str, Any]:
    core = attachment.between_calls()
    try:
        core.first_text("state_dict()", "")
    except UsageError as error:
        raise UsageError(
            f"{error}. The optimizer's state is sharded: call state_dict() on all ranks, or use save()"
        ) from None
    state = {
        index: {"step": torch.tensor(float(core.step_count(name)))}
        | {key: core.read(name, field) for key, field in fields_of(attachment, name).items()}
        | ({of_rows[0]: core.read_row_moment(name)} if (of_rows := core.row_moment(name)) else {})
        for index, name in trainable_by_index(attachment, groups).items()
    }
    indices = iter(range(sum(len(group["params"]) for group in groups)))
    packed = [group | {"params": [next(indices) for _ in group["params"]]} for group in groups]
    progress = core.progress()
    return {"state": state, "param_groups": packed, "zerocore": {key: getattr(progress, key) for key in PROGRESS}}


def scatter(attachment: Attachment, groups: list[Group], saved: dict[str, Any]) -> None:
    """It checks all that it can before it changes anything."""
    core = attachment.between_calls()
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved["param_groups"]))
    if sizes != saved_sizes:
        raise UsageError(f"the state dict's groups have {saved_sizes} parameters, but the optimizer's have {sizes}")
    for number, (group, other) in enumerate(zip(groups, saved["param_groups"], strict=True)):
        if other.get("rule", group["rule"]) != group["rule"]:
            raise UsageError(f"group {number} was trained by {other['rule']}, and would go on under {group['rule']}")
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    states = {
        name: saved["state"].get(keys[index], {}) for index, name in trainable_by_index(attachment, groups).items()
    }
    for name, state in states.items():
        tensors = {key: value for key, value in state.items() if key != "step" and value is not None}
        shapes = shapes_of(attachment, name)
        moments = shapes.keys() - {"master", "average"}
        if (found := tensors.keys() - {"master", "average"}) and found != moments:
            raise UsageError(
                f"the state dict has {some(sorted(found))} for {name!r}, whose rule keeps {some(sorted(moments))}"
            )
        for key, value in tensors.items():
            if value.shape != shapes[key] or not value.isfinite().all():
                raise UsageError(f"the state dict's {key} of {name!r} has another shape, or is not finite")
    steps = {}
    for name, state in states.items():
        for key, field in fields_of(attachment, name).items():
            if (value := state.get(key)) is not None or field >= 0:
                core.write(
                    name, field, torch.zeros(shapes_of(attachment, name)[key]) if value is None else value, False
                )
        if of_rows := core.row_moment(name):
            value = state.get(of_rows[0])
            core.write_row_moment(name, [0] * of_rows[1] if value is None else value.tolist())
        steps[name] = int(state.get("step", any(value is not None for value in state.values())))
    own = core.progress()
    from_torch = {
        "policies": own.policies,
        "seed": own.seed,
        "applied_steps": max(steps.values(), default=0),
        "futile_skips": 0,
    }
    core.restore_progress(_core.Progress(**saved.get("zerocore", from_torch)), steps)
    for group, other in zip(groups, saved["param_groups"], strict=True):
        group.update((key, value) for key, value in other.items() if key not in ("params", "param_names"))
