"""Finds the model, the optimizer, the average and the loss scaler in what a script saved, each with its key."""

from pathlib import Path

from . import stand_ins
from .errors import require, some
from .options import Options
from .rules import is_muon
from .state import AVERAGE
from .tensors import Lazy
from .trees import children, describe, dicts_in, is_optimizer

MODEL_KEYS = {"model", "module", "net", "state_dict", "model_state", "model_state_dict"}


def choose(found: dict[str, dict], wanted: str | None, what: str, path: Path) -> tuple[str, dict]:
    if wanted is None:
        require(len(found) == 1, f"{path} has several {what}s, {some(found)}: choose one with --{what}-key")
        return next(iter(found.items()))
    require(wanted in found, f"{path} has no {what} under {wanted!r}, but under {some(found)}")
    return wanted, found[wanted]


def objects_in(tree: object) -> dict[str, stand_ins.StandIn]:
    places = [("", tree), *(child for key, node in dicts_in(tree) for child in children(node, key))]
    return {key: value for key, value in places if isinstance(value, stand_ins.StandIn)}


def unopened(tree: object) -> str:
    """For a message that says that something was not found."""
    objects = [describe(key, value).strip() for key, value in objects_in(tree).items()]
    return f" (pickled objects are not opened: {some(objects)})" if objects else ""


def state_dicts_in(tree: object) -> dict[str, dict]:
    def has_tensors(node: dict) -> bool:
        return any(isinstance(value, Lazy) or stand_ins.is_tensor(value) for value in node.values())

    return {key: node for key, node in dicts_in(tree) if not is_optimizer(node) and has_tensors(node)}


def find_model(tree: object, options: Options, path: Path) -> tuple[str, dict]:
    found = state_dicts_in(tree)
    advice = "name the file of the weights with --weights"
    require(found, f"{path} has no model's state dict{unopened(tree)}: {advice}")
    if options.model_key is not None:
        return choose(found, options.model_key, "model", path)
    usual = {key: node for key, node in found.items() if key.rpartition("/")[2] in MODEL_KEYS}
    objects = objects_in(tree).items()
    models = [key for key, value in objects if stand_ins.is_module(value) or key.rpartition("/")[2] in MODEL_KEYS]
    advice = "save its state_dict(), or choose another with --model-key"
    require(usual or not models, f"{path} has a pickled object under {some(models)}: {advice}")

    def has_weights(node: dict) -> bool:
        """Random states are bytes, and scores have no axes."""
        return any(isinstance(v, Lazy) and v.shape and v.dtype.is_floating_point for v in node.values())

    likely = {key: node for key, node in found.items() if has_weights(node)}
    return choose(usual or likely or found, None, "model", path)


def find_average(tree: object, options: Options, path: Path) -> tuple[str, dict] | None:
    found = state_dicts_in(tree)
    if options.average_key is None and (AVERAGE not in found or options.model_key == AVERAGE):
        return None
    return choose(found, AVERAGE if options.average_key is None else options.average_key, "average", path)


def has_muons_groups(optimizer: dict) -> bool:
    groups = optimizer.get("param_groups")
    return isinstance(groups, list) and any(isinstance(group, dict) and is_muon(group) for group in groups)


def find_optimizers(tree: object, options: Options, path: Path) -> dict[str, dict]:
    """One, or else a torch.optim.Muon and the one that trains the other parameters."""
    found = {key: node for key, node in dicts_in(tree) if is_optimizer(node)}
    advice = "For weights alone, call zc::import_weights"
    require(found, f"{path} has no optimizer's state dict{unopened(tree)}. {advice}")
    # A configuration may have a key called param_groups too.
    likely = {key: node for key, node in found.items() if "state" in node or "param_groups" not in node}
    wanted = options.optimizer_key
    if wanted is None and sorted(map(has_muons_groups, likely.values())) == [False, True]:
        return likely
    return dict([choose(likely if likely and wanted is None else found, wanted, "optimizer", path)])


def find_scaler(tree: object, path: Path) -> tuple[str, dict] | None:
    found = {key: node for key, node in dicts_in(tree) if "_growth_tracker" in node}
    require(len(found) <= 1, f"{path} has several loss scalers, {some(found)}: save it with one")
    return next(iter(found.items()), None)
