"""Finds the model, the optimizer and the loss scaler in what PyTorch or Hugging Face saved."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import dcp, safetensors_file, scalers, torch_file
from .errors import reading, require, some
from .options import Options, read_names
from .positions import ADVICE
from .regions import File
from .state import Foreign
from .tensors import Lazy, number

OPTIMIZER_FILES = ["optimizer.pt", "optimizer.bin"]
WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
MODEL_KEYS = {"model", "module", "net", "state_dict", "model_state", "model_state_dict"}


def file_in(path: Path, usual_names: list[str], otherwise: str) -> Path:
    """`path` itself, unless it is a plain folder."""
    if not path.is_dir() or (path / dcp.METADATA).exists():
        return path
    found = [name for name in usual_names if (path / name).exists()]
    require(len(found) == 1, f"{path} has {'several' if found else 'none'} of {some(usual_names)}: {otherwise}")
    return path / found[0]


def load_tree(path: Path) -> Any:  # noqa: ANN401
    if path.is_dir():
        return dcp.load(path)
    if path.name.endswith(".index.json"):
        with reading(path):
            places = json.loads(path.read_bytes())["weight_map"]
            plain = all(Path(name).name == name and not name.endswith(".json") for name in places.values())
            require(plain, f"{path} names something other than a file of weights in its folder")
            parts = {name: load_tree(path.parent / name) for name in set(places.values())}
            return {key: parts[name][key] for key, name in places.items()}
    return safetensors_file.load(path) if path.suffix == ".safetensors" else torch_file.load(File(path))


def is_optimizer(node: dict) -> bool:
    return any(str(key).partition(".")[0] == "param_groups" for key in node)


def dicts_in(node: object, key: str = "") -> Iterator[tuple[str, dict]]:
    """With keys such as "app/model". It does not look inside an optimizer's state."""
    if isinstance(node, dict):
        yield key, node
    if isinstance(node, list | tuple) or (isinstance(node, dict) and not is_optimizer(node)):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from dicts_in(child, f"{key}/{name}" if key else str(name))


def choose(found: dict[str, dict], wanted: str | None, what: str, path: Path) -> tuple[str, dict]:
    if wanted is None:
        require(len(found) == 1, f"{path} has several {what}s, {some(found)}: choose one with --{what}-key")
        return next(iter(found.items()))
    require(wanted in found, f"{path} has no {what} under {wanted!r}, but under {some(found)}")
    return wanted, found[wanted]


def find_weights(tree: object, options: Options, path: Path) -> tuple[str, dict[str, Lazy]]:
    found = {}
    for key, node in dicts_in(tree):
        if not is_optimizer(node) and (tensors := {k: v for k, v in node.items() if isinstance(v, Lazy)}):
            found[key] = tensors
    require(found, f"{path} has no model's state dict: name the file of the weights with --weights")
    usual = {key: tensors for key, tensors in found.items() if key.rpartition("/")[2] in MODEL_KEYS}
    return choose(usual if usual and options.model_key is None else found, options.model_key, "model", path)


def unflatten(saved: dict, groups: list[list[str]] | None) -> dict:
    """flatten_optimizer_state_dict gives keys such as "state.NAME.step" and "param_groups.NAME.lr", and no groups."""
    parts: dict[str, dict[str, dict]] = {"state": {}, "param_groups": {}}
    for key, value in saved.items():
        part, _, rest = key.partition(".")
        name, _, entry = rest.rpartition(".")
        parts[part].setdefault(name, {})[entry] = number(value) if entry == "lr" else value
    settings = parts["param_groups"]
    groups = groups or [list(settings)]
    problem = "the optimizer's state is flattened, and its settings do not fit the groups"
    require(sorted(name for group in groups for name in group) == sorted(settings), f"{problem} of --names")
    require(all(settings[name] == settings[group[0]] for group in groups for name in group), f"{problem}: {ADVICE}")
    named = [settings[group[0]] | {"params": group, "param_names": group} for group in groups]
    return {"state": parts["state"], "param_groups": named}


def find_optimizer(tree: object, options: Options, path: Path) -> dict:
    found = {key: node for key, node in dicts_in(tree) if is_optimizer(node)}
    require(found, f"{path} has no optimizer's state dict. For weights alone, call zc::import_weights")
    saved = choose(found, options.optimizer_key, "optimizer", path)[1]
    return saved if "param_groups" in saved else unflatten(saved, read_names(options.names).groups)


def load(options: Options) -> Foreign:
    path = file_in(options.source, OPTIMIZER_FILES, "name the file or folder of one checkpoint")
    tree = load_tree(path)
    optimizer = find_optimizer(tree, options, path)

    weights_path = file_in(options.weights or options.source, WEIGHT_FILES, "name the weights with --weights")
    key, weights = find_weights(tree if weights_path == path else load_tree(weights_path), options, weights_path)

    if (options.source / "scaler.pt").exists():
        tree = load_tree(options.source / "scaler.pt")
    scales = {key: node for key, node in dicts_in(tree) if "_growth_tracker" in node}
    require(len(scales) <= 1, f"{path} has several loss scalers, {some(scales)}: save it with one")

    kind = "a PyTorch distributed checkpoint" if path.is_dir() else "a torch.optim state"
    return Foreign(
        origin=f"{kind}, with the weights of {repr(key) + ' in ' if key else ''}{weights_path}",
        weights=weights,
        groups=optimizer["param_groups"],
        state={str(key): entry for key, entry in optimizer.get("state", {}).items()},
        scaler=scalers.from_grad_scaler(*scales.values()) if scales else {},
        keeps_order=weights_path.is_file() and weights_path.suffix not in (".safetensors", ".json"),
        copies_ties=weights_path.is_dir(),
    )
