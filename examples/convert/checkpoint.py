"""A zerocore checkpoint, as docs/checkpoint-format.md specifies it."""

import json
import time
from pathlib import Path

import torch
from xxhash import xxh3_64_hexdigest

from . import archive, state_file, torch_file
from .errors import reading, require
from .regions import File
from .state import Parameter, Run
from .tensors import Filled, Joined, Lazy, Stored, filling

INDEX = "zerocore.index.json"
FORMAT, VERSION = "zerocore-checkpoint", 1


def with_checksum(rest: bytes) -> bytes:
    return f'{{"checksum":"{xxh3_64_hexdigest(rest)}",'.encode() + rest


def read_index(path: Path) -> dict:
    index = json.loads(text := path.read_bytes())
    require(index["format"] == FORMAT, f"{path} is not the index of a zerocore checkpoint")
    require(index["version"] in (1, 2), f"{path} has format version {index['version']}: use a newer zerocore")
    require(text == with_checksum(text[31:]), f"{path} is damaged or was edited: its checksum is wrong")
    return index


def read_buffers(user_data: Stored) -> dict[str, Lazy]:
    """Those of TorchModel::save_buffers. Any other user data means nothing to PyTorch."""
    saved = torch_file.load(user_data.region) if archive.is_archive(user_data.region) else {}
    return {name: value for name, value in saved.items() if isinstance(value, Lazy)}


def load(folder: Path) -> Run:
    with reading(folder / INDEX):
        index = read_index(folder / INDEX)
        several = any("moments" in entry for entry in index["parameters"].values())
        require(not several, f"{folder} has several update rules, and an optimizer of PyTorch's has one")
        cut = any("parts" in entry for entry in index["parameters"].values())
        require(not cut, f"{folder} holds tensor-parallel parts: load it into a model without them, and save it again")
        paths = [folder / f"state-{index['stamp']}-{rank}.safetensors" for rank in range(len(index["file_bytes"]))]
        files = [state_file.load(path, {"stamp": str(index["stamp"]), "rank": str(r)}) for r, path in enumerate(paths)]

        def join(field: str, name: str) -> Lazy:
            entry = index["parameters"][name]
            ranks = [first + stride * i for first, stride, count, _ in entry["runs"] for i in range(count)]
            parts = [files[rank][f"{field}/{name}"] for rank in ranks]
            tensor = Joined(parts[0].dtype if parts else torch.float32, tuple(entry["shape"]), parts)
            require(sum(part.numel for part in parts) == tensor.numel, f"the slices of {name!r} do not add up")
            return tensor

        parameters = {}
        for name, entry in index["parameters"].items():
            moments = {moment: join(moment, name) for moment in index["moments"] if entry["trainable"]}
            parameters[name] = Parameter(
                join("weight", name), entry["trainable"], entry["group"], entry["steps"], moments, entry["frozen"]
            )
        scaler, buffers = index["policies"].get("Scaler", {}), read_buffers(files[0]["user_data"])
        return Run(index["moments"], index["groups"], parameters, scaler, buffers, index.get("average", False))


def bytes_in(path: Path) -> Lazy:
    return filling(File(path))


def save(run: Run, folder: Path, scratch: Path) -> None:
    """As one rank would have saved it."""
    tensors: dict[str, Lazy] = {}
    entries = {}
    for name, parameter in run.parameters.items():
        weight = parameter.weight
        for field, tensor in {"weight": weight, **parameter.moments}.items() if weight.numel else ():
            dtype = torch.float32 if parameter.trainable else weight.dtype
            tensors[f"{field}/{name}"] = Joined(dtype, weight.shape, [tensor])
        entries[name] = {key: getattr(parameter, key) for key in ("group", "trainable", "frozen", "steps")}
        entries[name] |= {"shape": weight.shape, "runs": [[0, 1, 1, weight.numel]] if weight.numel else []}
    (scratch / "policies").write_text("{}")
    tensors |= {"policies": bytes_in(scratch / "policies"), "user_data": Filled(torch.uint8, (0,))}
    if run.buffers:
        torch_file.save(run.buffers, scratch / "buffers")
        tensors["user_data"] = bytes_in(scratch / "buffers")

    stamp = time.time_ns() // 1000
    folder.mkdir()
    state_file.save(tensors, {"stamp": str(stamp), "rank": "0"}, path := folder / f"state-{stamp}-0.safetensors")
    index = {
        "format": FORMAT,
        "version": VERSION,
        "stamp": stamp,
        "file_bytes": [path.stat().st_size],
        "moments": run.moments,
        "parameters": entries,
        "groups": run.groups,
        "policies": {"Scaler": run.scaler} if run.scaler else {},
        "futile_skips": 0,
    }
    (folder / INDEX).write_bytes(with_checksum(json.dumps(index, allow_nan=False).encode()[1:]))
