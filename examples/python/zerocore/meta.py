"""Makes a model that was built on the meta device fit for an optimizer, without giving its weights any memory."""

import torch
from torch import nn

from .errors import UsageError


def give_placeholders(model: nn.Module, device: torch.device) -> list[str]:
    """Returns the names of the tensors that now wait for values."""
    waiting = []
    for path, module in model.named_modules():
        if absent := [name for name, buffer in module._buffers.items() if buffer is not None and buffer.is_meta]:
            derived = compute_buffers(model, module, absent, device)
            for name in (name for name in absent if name not in derived):
                if name in module._non_persistent_buffers_set:
                    raise UsageError(
                        f"the buffer {f'{path}.{name}'.lstrip('.')!r} is on the meta device, and no file holds it: "
                        "give it its values before building the optimizer"
                    )
                waiting.append(f"{path}.{name}".lstrip("."))
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            zero = torch.zeros((), dtype=parameter.dtype, device=device).expand(parameter.shape)
            stand_in = nn.Parameter(zero if parameter.is_floating_point() else zero.clone(), parameter.requires_grad)
            stand_in.__dict__.update(parameter.__dict__)
            torch.utils.swap_tensors(parameter, stand_in)  # Groups and tied modules keep their object.
            waiting.append(name)
    return waiting


def compute_buffers(model: nn.Module, module: nn.Module, names: list[str], device: torch.device) -> list[str]:
    """Gives buffers memory, and lets the module's own initialisers fill them. Returns those that they did."""
    owners = [
        inner
        for inner in model.modules()
        if hasattr(inner, "_init_weights") and any(m is module for m in inner.modules())
    ]
    is_safe = all(
        parameter.is_meta for parameter in module.parameters()
    )  # An initialiser would overwrite real weights.
    results = []
    for filler in (1, 0):
        for name in names:
            module._buffers[name] = torch.full_like(getattr(module, name), filler, device=device)
        with torch.no_grad():
            if is_safe and owners:
                owners[-1]._init_weights(module)
            elif is_safe and hasattr(module, "reset_parameters"):
                module.reset_parameters()
        results.append({name: getattr(module, name) for name in names})
    return [name for name in names if not results[0][name].is_meta and torch.equal(results[0][name], results[1][name])]
