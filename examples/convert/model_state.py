"""Takes the tensors from a model's state dict, and answers for its other entries."""

from . import stand_ins, trees
from .errors import some
from .losses import require_allowed
from .options import Options
from .tensors import Lazy


def tensors_of(saved: dict, options: Options) -> dict[str, Lazy]:
    """A dict that also holds the optimizer is a whole checkpoint, so its other objects are not the model's."""
    own = not any(trees.is_optimizer(node) for _, node in trees.dicts_in(saved))
    extra = []
    for name, value in saved.items():
        if stand_ins.is_tensor(value):
            stand_ins.require_plain(value, f"the model's {name!r}")
        opaque = own and isinstance(value, stand_ins.StandIn)
        if (opaque or str(name).endswith("_extra_state")) and not isinstance(value, Lazy | None):
            extra.append(trees.describe(name, value))
    if extra:
        require_allowed({"extra_state": f"the model's {some(extra)}"}, "a zerocore checkpoint", options)
    return {name: value for name, value in saved.items() if isinstance(value, Lazy)}
