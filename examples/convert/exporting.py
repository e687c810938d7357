"""Turns a run of zerocore's into the state dicts of a model, an optimizer and a GradScaler."""

import torch

from . import positions, rules, scalers
from .errors import Refusal, require, some
from .options import Names
from .state import Parameter, Run
from .tensors import Filled


def state_of(parameter: Parameter, rule: rules.Rule) -> dict:
    if rule is rules.SGD:
        return parameter.moments
    step = Filled(torch.float32, (), parameter.steps) if rule is rules.ADAM else parameter.steps
    return {"step": step, **parameter.moments}


def checked_groups(run: Run, given: list[list[str]] | None) -> list[list[str]]:
    """load_state_dict goes by position alone, so a wrong order would pass unnoticed."""
    if given is None:
        raise Refusal(f"torch.optim goes by the parameters' order, which a checkpoint lacks: {positions.ADVICE}")
    require(len(given) == len(run.groups), f"the checkpoint has {len(run.groups)} groups, but {len(given)} are named")
    listed = {name: index for index, group in enumerate(given) for name in group}
    require(len(listed) == sum(map(len, given)), "the groups of --names have a parameter twice")
    for name in listed:
        require(name in run.parameters, f"the checkpoint lacks {name!r}: it has {some(run.parameters)}")
    for name, parameter in run.parameters.items():
        if parameter.trainable and (name in listed or parameter.steps):
            group = parameter.group
            require(listed.get(name) == group, f"the checkpoint has {name!r} in group {group}, and --names does not")
    return given


def to_state_dicts(run: Run, names: Names) -> tuple[dict, list[str]]:
    """What to save, and lines for the report."""
    rule = next((rule for rule in rules.RULES if set(rule.moments) == set(run.moments)), None)
    if rule is None:
        raise Refusal(f"the checkpoint is not of AdamW, Adam, Sgd or Lion: its moments are {some(run.moments)}")
    tied = names.tied or {}
    for alias, name in tied.items():
        if alias in run.parameters:
            require(name not in run.parameters, f"the checkpoint holds {alias!r} and {name!r} apart")
            run.parameters[name] = run.parameters.pop(alias)
        require(name in run.parameters, f"the checkpoint lacks {name!r}, to which {alias!r} is tied")
    model = {name: parameter.weight for name, parameter in run.parameters.items()}
    model |= {alias: model[name] for alias, name in tied.items()} | run.buffers

    state, groups, position = {}, [], 0
    for fields, members in zip(run.groups, checked_groups(run, names.groups), strict=True):
        keys = list(range(position, position := position + len(members)))
        groups.append(rules.to_group(rule, fields) | {"params": keys, "param_names": members})
        for key, name in zip(keys, members, strict=True):
            if run.parameters[name].steps:
                state[key] = state_of(run.parameters[name], rule)

    saved = {"model": model, "optimizer": {"state": state, "param_groups": groups}}
    if "scale" in run.scaler:
        saved["scaler"] = scalers.to_grad_scaler(run.scaler)
    report = [f"Read a zerocore checkpoint, to give the state dicts {some(saved)}"]
    if run.has_average:
        report.append("Left out: the moving average of the weights. use_average() and export_weights() give that")
    if frozen := [name for name, parameter in run.parameters.items() if parameter.frozen]:
        report.append(f"Frozen, so turn off their requires_grad: {some(frozen)}")
    return saved, report
