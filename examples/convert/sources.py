"""Reads a run from the files that PyTorch or Hugging Face saved."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from . import dcp, model_state, safetensors_file, scalers, torch_file
from .errors import reading, require, some
from .finding import find_average, find_model, find_optimizers, find_scaler
from .options import Options, read_names
from .positions import ADVICE
from .regions import File
from .state import Foreign
from .tensors import Lazy, number
from .trees import children, left_out

OPTIMIZER_FILES = ["optimizer.pt", "optimizer.bin"]
WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
OPTIMIZER_KEY = re.compile(r"(state|param_groups)($|\.)")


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


def joined(first: dict, second: dict | None = None) -> dict:
    """The second optimizer's groups follow the first's, and its positions do."""
    if second is None:
        return first
    count = sum(len(group["params"]) for group in first["param_groups"])

    def moved(key: object) -> object:
        return int(str(key)) + count if str(key).isdigit() else key

    later = [group | {"params": list(map(moved, group["params"]))} for group in second["param_groups"]]
    state = first.get("state", {}) | {moved(key): entry for key, entry in second.get("state", {}).items()}
    return {"state": state, "param_groups": first["param_groups"] + later}


def other_files(folder: Path) -> list[str]:
    """Such as a Trainer's scheduler.pt."""
    taken = ("optimizer.", "scaler.pt", "model.", "model-", "pytorch_model")
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith(taken))


def load(options: Options) -> Foreign:
    path = file_in(options.source, OPTIMIZER_FILES, "name the file or folder of one checkpoint")
    trees = {path: load_tree(path)}
    used: dict[Path, list[str]] = defaultdict(list)

    def tree_of(file: Path) -> object:
        return trees[file] if file in trees else trees.setdefault(file, load_tree(file))

    optimizers = find_optimizers(trees[path], options, path)
    for key, each in optimizers.items():
        used[path] += [k for k, _ in children(each, key) if OPTIMIZER_KEY.match(k.removeprefix(key).lstrip("/"))]
    optimizer = joined(*optimizers.values())
    if "param_groups" not in optimizer:
        optimizer = unflatten(optimizer, read_names(options.names).groups)

    weights_path = file_in(options.weights or options.source, WEIGHT_FILES, "name the weights with --weights")
    key, model = find_model(tree_of(weights_path), options, weights_path)
    used[weights_path] += [place for place, value in children(model, key) if isinstance(value, Lazy)]
    if average := find_average(trees[weights_path], options, weights_path):
        used[weights_path].append(average[0])

    scaler_path = options.source / "scaler.pt" if (options.source / "scaler.pt").exists() else path
    if scaler := find_scaler(tree_of(scaler_path), scaler_path):
        used[scaler_path].append(scaler[0])

    kind = "a PyTorch distributed checkpoint" if path.is_dir() else "a torch.optim state"
    rest = [place for file, tree in trees.items() for place in left_out(tree, used[file])]
    return Foreign(
        origin=f"{kind}, with the weights of {repr(key) + ' in ' if key else ''}{weights_path}",
        weights=model_state.tensors_of(model, options),
        groups=optimizer["param_groups"],
        state={str(key): entry for key, entry in optimizer.get("state", {}).items()},
        scaler=scalers.from_grad_scaler(scaler[1]) if scaler else scalers.Scaler(),
        average=model_state.tensors_of(average[1], options) if average else None,
        keeps_order=weights_path.is_file() and weights_path.suffix not in (".safetensors", ".json"),
        copies_ties=weights_path.is_dir(),
        left_out=rest + (other_files(options.source) if path != options.source else []),
    )
