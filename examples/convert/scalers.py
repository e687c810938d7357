"""Between the states of other systems' loss scalers and the fields of DynamicScale or StaticScale."""

from .state import Fields
from .tensors import number


def from_grad_scaler(saved: dict) -> Fields:
    return {"scale": number(saved["scale"]), "clean_steps": int(number(saved["_growth_tracker"])), "overflows": 0}


def from_deepspeed(saved: dict) -> Fields:
    scale = float(saved["cur_scale"])
    if "cur_iter" not in saved:
        return {"scale": scale} if scale != 1 else {}
    # DeepSpeed lets the scale grow one step after a window is full, and DynamicScale in the step that fills it.
    clean_steps = max(saved["cur_iter"] - saved["last_overflow_iter"] - 2, 0) % saved["scale_window"]
    overflows = saved["delayed_shift"] - saved["cur_hysteresis"]
    return {"scale": scale, "clean_steps": int(clean_steps), "overflows": int(overflows)}


def to_grad_scaler(fields: Fields) -> Fields:
    """GradScaler loads its settings too. A checkpoint has none, so these are DynamicScale's defaults."""
    dynamic = "clean_steps" in fields
    return {
        "scale": fields["scale"],
        "growth_factor": 2.0 if dynamic else 1.0,
        "backoff_factor": 0.5 if dynamic else 1.0,
        "growth_interval": 2000,
        "_growth_tracker": fields.get("clean_steps", 0),
    }
