"""Between the states of other systems' loss scalers and the fields of DynamicScale or StaticScale."""

import math
from dataclasses import dataclass, field

from .errors import require
from .stand_ins import require_plain
from .tensors import number

GRAD_SCALER_DEFAULTS = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 2000}  # DynamicScale's too


@dataclass
class Scaler:
    fields: dict[str, float] = field(default_factory=dict)
    options: dict[str, float] = field(default_factory=dict)  # DynamicScale's, which a checkpoint does not hold

    def __post_init__(self) -> None:
        scale = self.fields.get("scale", 1)
        require(0 < scale < math.inf, f"the loss scale is {scale}")


def from_grad_scaler(saved: dict) -> Scaler:
    require_plain(saved, "the loss scaler")
    names = {"growth": "growth_factor", "backoff": "backoff_factor", "interval": "growth_interval"}
    fields = {"scale": number(saved["scale"]), "clean_steps": int(number(saved["_growth_tracker"])), "overflows": 0}
    return Scaler(fields, {ours: number(saved[theirs]) for ours, theirs in names.items() if theirs in saved})


def from_deepspeed(saved: dict) -> Scaler:
    scale = float(saved["cur_scale"])
    if "cur_iter" not in saved:
        return Scaler({"scale": scale} if scale != 1 else {})
    # DeepSpeed lets the scale grow one step after a window is full, and DynamicScale in the step that fills it.
    clean_steps = max(saved["cur_iter"] - saved["last_overflow_iter"] - 2, 0) % saved["scale_window"]
    overflows = saved["delayed_shift"] - saved["cur_hysteresis"]
    return Scaler(
        {"scale": scale, "clean_steps": int(clean_steps), "overflows": int(overflows)},
        {"interval": saved["scale_window"], "hysteresis": saved["delayed_shift"], "min": saved["min_scale"]},
    )


def to_grad_scaler(fields: dict[str, float], given: dict | None) -> dict[str, float]:
    """GradScaler loads its settings too. A checkpoint has none, so they are those `given`, or else the defaults."""
    settings = {key: (given or {}).get(key, default) for key, default in GRAD_SCALER_DEFAULTS.items()}
    if "clean_steps" not in fields:
        settings |= {"growth_factor": 1.0, "backoff_factor": 1.0}
    # GradScaler grows when its count equals the interval, so one that is past it would never grow again.
    clean_steps = min(fields.get("clean_steps", 0), settings["growth_interval"] - 1)
    return {"scale": fields["scale"], **settings, "_growth_tracker": clean_steps}
