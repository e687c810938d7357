"""Between torch.optim's parameter groups and the core's."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from . import _core
from .errors import UsageError, some

RULES = ("adamw", "adam", "sgd", "lion", "lamb", "muon", "normuon")
MATRIX_RULES = ("muon", "normuon")
SETTINGS = {name for rule in RULES for name in _core.settings_of_rule(rule)} | {"betas"}
# torch.optim's keys that change the update, with the one value that can be honoured.
FIXED = {"amsgrad": False, "maximize": False, "differentiable": False}
IMPLEMENTATION = {"foreach", "fused", "capturable", "decoupled_weight_decay"}
NOT_HIDDEN = re.compile(r"embed|token|(^|\.)(wte|wpe|pos\w*|\w*head|classifier|score)(\.|$)")

Group = dict[str, Any]


def in_core_terms(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's settings, with `betas` taken apart."""
    for key, value in FIXED.items():
        if group.get(key, value) != value:
            raise UsageError(f"{key}={group[key]!r} is not supported")
    settings = {
        key: value.item() if torch.is_tensor(value) else value for key, value in group.items() if key in SETTINGS
    }
    if "betas" in settings:
        if "beta1" in settings or "beta2" in settings:
            raise UsageError('a group has "betas" and also "beta1" or "beta2": change "betas"')
        settings["beta1"], settings["beta2"] = map(float, settings.pop("betas"))
    return settings


def in_torch_terms(settings: dict[str, Any]) -> dict[str, Any]:
    if "beta1" in settings:
        settings["betas"] = (settings.pop("beta1"), settings.pop("beta2"))
    return settings


def hidden_matrices(model: nn.Module) -> set[int]:
    """The ids of the parameters that suit Muon: all matrices but the embeddings and the head."""
    others = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    if not hasattr(model, "get_output_embeddings"):
        blocks = [block for each in model.modules() if isinstance(each, nn.ModuleList) for block in each]
        stacked = {id(inner) for block in blocks for inner in block.modules() if inner is not block}
        linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
        others += ([module for module in linears if id(module) not in stacked] or linears)[-1:]
    elif (head := model.get_output_embeddings()) is not None:
        others.append(head)
    matrices = {
        id(p) for name, p in model.named_parameters() if sum(n > 1 for n in p.shape) > 1 and not NOT_HIDDEN.search(name)
    }
    return matrices - {id(parameter) for module in others for parameter in module.parameters()}


def members_of(model: nn.Module, groups: list[Group]) -> None:
    """Makes each group's "params" a list of parameters. A group that names none gets those that the others leave."""
    by_name = dict(model.named_parameters(remove_duplicate=False))
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    owners: dict[int, int] = {}
    for number, group in enumerate(groups):
        if "params" not in group:
            continue
        given = [group["params"]] if isinstance(group["params"], torch.Tensor | str) else group["params"]
        group["params"] = []
        for member in given:
            parameter = (
                by_name.get(member) if isinstance(member, str) else member[1] if isinstance(member, tuple) else member
            )
            if id(parameter) not in names:
                what = repr(member) if isinstance(member, str) else "a tensor"
                raise UsageError(f"group {number} has {what} that is not one of the model's parameters")
            if id(parameter) not in owners:
                group["params"].append(parameter)
            if owners.setdefault(id(parameter), number) != number:
                raise UsageError(f"{names[id(parameter)]!r} is in groups {owners[id(parameter)]} and {number}")
    rest = [parameter for parameter in model.parameters() if id(parameter) not in owners]
    for group in groups:
        if "params" not in group:
            group["params"], rest = rest, []
    if left_out := [names[id(parameter)] for parameter in rest if parameter.requires_grad]:
        raise UsageError(
            f"{some(left_out)} need gradients, but are in no group: add them, or call requires_grad_(False)"
        )


def arrange(model: nn.Module, given: Iterable[Group] | None, common: Group, rule: str, split: bool) -> list[Group]:
    """Gives each group its parameters, and those `common` settings that its rule has.

    With `split`, a group that takes a matrix rule from the whole model leaves all but its hidden matrices to AdamW.
    """
    listed = [{}] if given is None else list(given)
    if not listed or not all(isinstance(group, Mapping) for group in listed):
        raise UsageError('groups must be a list of dicts, such as [{"params": [...], "lr": 1e-3}]')
    groups = [dict(group) for group in listed]
    members_of(model, groups)
    for number, group in enumerate(groups):
        for key in group.keys() - SETTINGS - {"params", "rule"}:
            if near := difflib.get_close_matches(key, [*SETTINGS, "params", "rule"], 1, 0.85):
                raise UsageError(f"{key!r} in group {number} is not a setting: did you mean {near[0]!r}?")
    if split and rule in MATRIX_RULES:
        hidden = hidden_matrices(model)
        # A bare beta2 is NorMuon's, and betas are AdamW's.
        bare = {"beta2": common["beta2"]} if rule == "normuon" and "beta2" in common else {}
        common = {key: value for key, value in common.items() if key not in bare}
        for group in [group for group in groups if "rule" not in group]:
            for_rows = bare | ({"beta2": group.pop("beta2")} if rule == "normuon" and "beta2" in group else {})
            own, for_adamw = in_core_terms(group), _core.settings_of_rule("adamw")
            rest = {key: value for key, value in group.items() if key not in SETTINGS}
            others = [parameter for parameter in group["params"] if id(parameter) not in hidden]
            groups.append(
                rest | {key: own[key] for key in own if key in for_adamw} | {"params": others, "rule": "adamw"}
            )
            for key in ("betas", "beta1", "beta2"):
                group.pop(key, None)
            group |= for_rows
            group["params"] = [parameter for parameter in group["params"] if id(parameter) in hidden]
        common = {"match_rms_adamw": True} | common  # so that one rate suits both
    settings = in_core_terms(common)
    unused = set(settings)
    for number, group in enumerate(groups):
        fitting = {key: settings[key] for key in _core.settings_of_rule(group.get("rule", rule)) if key in settings}
        if "betas" in common and "beta1" not in fitting:  # They are Adam's, and NorMuon's beta2 is another matter.
            fitting.pop("beta2", None)
        unused -= fitting.keys()
        groups[number] = (
            {key: value for key, value in group.items() if key not in SETTINGS} | fitting | in_core_terms(group)
        )
    if unused := unused - {"match_rms_adamw"}:
        raise UsageError(f"no group's rule has the setting {some(sorted(unused))}")
    return groups
