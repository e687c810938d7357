"""Between a checkpoint's slices and a run with whole tensors."""

import time
from pathlib import Path

import torch

from . import archive, torch_file
from . import index as indexes
from .checkpoint import Checkpoint, whole
from .errors import Refusal
from .regions import File
from .safetensors_file import BUFFER, TYPES
from .state import AVERAGE, Parameter, Run
from .tensors import Filled, Joined, Lazy, Stored, filling


def buffers_in(user_data: Stored) -> dict[str, Lazy]:
    """Those of TorchModel::save_buffers, if that is what it holds."""
    if not archive.is_archive(user_data.region):
        return {}
    try:
        saved = torch_file.load(user_data.region)
    except Refusal:  # another kind of archive. If it is damage, that is found again when the bytes are copied
        return {}
    return saved if isinstance(saved, dict) and all(isinstance(value, Lazy) for value in saved.values()) else {}


def from_checkpoint(checkpoint: Checkpoint[Stored]) -> Run:
    index, parameters = checkpoint.index, {}
    for name, entry in index["parameters"].items():
        tensors = {field: whole(checkpoint, field, name) for field in indexes.fields_of(index, entry)}
        facts = {key: entry[key] for key in ("trainable", "group", "steps", "frozen")}
        weight, average = tensors.pop("weight"), tensors.pop(AVERAGE, None)
        parameters[name] = Parameter(weight, moments=tensors, average=average, **facts)
    # float() also reads the format's words for what is not finite.
    groups = [{k: float(v) if isinstance(v, str) else v for k, v in group.items()} for group in index["groups"]]
    user_data = [file["user_data"] for file in checkpoint.files]
    buffers = buffers_in(user_data[0])
    only_buffers = not any(data.numel for data in user_data[bool(buffers) :])
    first = checkpoint.files[0]
    buffers = {key.removeprefix(BUFFER): first[key] for key in first if key.startswith(BUFFER)} | buffers
    scaler = index["policies"].get("Scaler", {})
    return Run(index["rules"], index["moments"], groups, parameters, scaler, buffers, [] if only_buffers else user_data)


def to_checkpoint(run: Run, scratch: Path) -> Checkpoint:
    """As one rank would have saved it."""
    tensors: dict[str, Lazy] = {}
    entries = {}
    for name, parameter in run.parameters.items():
        weight = parameter.weight
        for field, tensor in parameter.tensors().items() if weight.numel else ():
            dtype = torch.float32 if parameter.trainable else weight.dtype
            tensors[f"{field}/{name}"] = Joined(dtype, weight.shape, [tensor])
        entries[name] = {key: getattr(parameter, key) for key in ("group", "trainable", "frozen", "steps")}
        entries[name] |= {"shape": weight.shape, "runs": [[0, 1, 1, weight.numel]] if weight.numel else []}
        if parameter.trainable and list(parameter.moments) != run.moments:
            entries[name]["moments"] = list(parameter.moments)
    tensors |= {BUFFER + name: buffer for name, buffer in run.buffers.items() if buffer.dtype in TYPES.values()}
    (scratch / "policies").write_text("{}")
    tensors |= {"policies": filling(File(scratch / "policies")), "user_data": Filled(torch.uint8, (0,))}
    if run.buffers:
        torch_file.save(run.buffers, scratch / "buffers")
        tensors["user_data"] = filling(File(scratch / "buffers"))

    stamp = time.time_ns() // 1000
    index = {
        "format": indexes.FORMAT,
        "stamp": stamp,
        "lineage": [[stamp, stamp]],
        "rules": run.rules,
        "moments": run.moments,
        "parameters": entries,
        "groups": run.groups,
        "policies": {"Scaler": run.scaler} if run.scaler else {},
        "futile_skips": 0,
    }
    return Checkpoint(index | ({"average": True} if run.has_average else {}), [tensors])
