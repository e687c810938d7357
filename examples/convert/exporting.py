"""Turns a zerocore checkpoint into the state dicts of a model, an optimizer and a GradScaler."""

import torch

from . import finite, positions, rules, runs, saved_rules, scalers, versions
from .checkpoint import Checkpoint
from .errors import Refusal, require, some
from .losses import require_allowed
from .options import Names, Options, read_names
from .state import AVERAGE, Parameter, Run
from .tensors import Filled, Lazy


def state_of(parameter: Parameter, rule: rules.Rule) -> dict:
    if rule in (rules.SGD, rules.MUON):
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


def checked_settings(run: Run, given: list[dict] | None, options: Options) -> list[dict]:
    """load_state_dict replaces whole groups, so what the checkpoint lacks, such as fused, has to be in the file."""
    if given is None:
        return [{} for _ in run.groups]
    require(len(given) == len(run.groups), f"the checkpoint has {len(run.groups)} groups, but {len(given)} settings")
    identified = rules.identify_each(given, options)
    for name, fields, group, (theirs, _) in zip(run.rules, run.groups, given, identified, strict=True):
        rule = rules.BY_NAME[name or "Adam"]
        [other] = rules.names_of(theirs, [group], None)
        alike = theirs is rule and (None in (name, other) or name == other or not fields["weight_decay"])
        require(alike, f"the checkpoint is of {name or rule.name}, and the optimizer of --names is {other or 'Adam'}")
    return given


def rename_tied(run: Run, tied: dict[str, str]) -> None:
    for alias, name in tied.items():
        if alias in run.parameters:
            require(name not in run.parameters, f"the checkpoint holds {alias!r} and {name!r} apart")
            run.parameters[name] = run.parameters.pop(alias)
        require(name in run.parameters, f"the checkpoint lacks {name!r}, to which {alias!r} is tied")


def optimizers_of(run: Run, names: Names, options: Options) -> dict[str, dict]:
    """Muon's groups make an optimizer of their own, if there are others."""
    listed, settings = checked_groups(run, names.groups), checked_settings(run, names.settings, options)
    optimizers: dict[str, dict] = {}
    for name, fields, others, members in zip(run.rules, run.groups, settings, listed, strict=True):
        own = "muon" if name == "Muon" and len(set(run.rules)) > 1 else "optimizer"
        optimizer = optimizers.setdefault(own, {"state": {}, "param_groups": []})
        position = sum(len(group["params"]) for group in optimizer["param_groups"])
        keys = list(range(position, position + len(members)))
        optimizer["param_groups"].append(
            others | rules.to_group(name, fields) | {"params": keys, "param_names": members}
        )
        for key, member in zip(keys, members, strict=True):
            if run.parameters[member].steps:
                optimizer["state"][key] = state_of(run.parameters[member], rules.BY_NAME[name or "Adam"])
    return optimizers


def left_out(index: dict) -> list[str]:
    """What PyTorch has no use for."""
    carried = ("Scaler.scale", "Scaler.clean_steps") if "scale" in index["policies"].get("Scaler", {}) else ()
    fields = [f"{slot}.{key}" for slot, values in index["policies"].items() for key, value in values.items() if value]
    return [name for name in fields if name not in carried] + ["seed"] * ("seed" in index)


def to_state_dicts(checkpoint: Checkpoint, options: Options) -> tuple[dict, list[str]]:
    """What to save, and lines for the report."""
    index, names = checkpoint.index, read_names(options.names)
    rule_names, notes = saved_rules.for_pytorch(index)
    notes += require_allowed(versions.later_rows(index), "torch.optim, with one step count for a parameter,", options)
    run = runs.from_checkpoint(Checkpoint(index | {"rules": rule_names}, checkpoint.files))
    run = run if options.allow_non_finite else finite.run(run)
    rename_tied(run, tied := names.tied or {})

    def model(weights: dict[str, Lazy]) -> dict[str, Lazy]:
        return weights | {alias: weights[name] for alias, name in tied.items()} | run.buffers

    saved: dict[str, object] = {"model": model({name: value.weight for name, value in run.parameters.items()})}
    saved |= optimizers_of(run, names, options)
    if "scale" in run.scaler:
        saved["scaler"] = scalers.to_grad_scaler(run.scaler, names.scaler)
    if "clean_steps" in run.scaler and not names.scaler:
        notes.append("The scaler has GradScaler's default interval and factors. --names can give others")
    if run.has_average:
        saved[AVERAGE] = model({name: value.average or value.weight for name, value in run.parameters.items()})
    if run.user_data:
        saved["user_data"] = list(run.user_data)

    lists = {
        "Frozen, so turn off their requires_grad": [name for name, value in run.parameters.items() if value.frozen],
        "Left out": left_out(index),
    }
    notes += [f"{label}: {some(entries, 100)}" for label, entries in lists.items() if entries]
    # Adam follows each group's decoupled_weight_decay, and AdamW overrides it.
    others = [name for name in rule_names if name != "Muon"]
    optimizer = rules.PYTORCH_CLASSES["Adam" if "Adam" in others else (others or rule_names)[0]]
    optimizer += ", and with torch.optim.Muon for 'muon'" * ("muon" in saved)
    return saved, [f"Read a zerocore checkpoint, to give {some(saved, 5)}", *notes, f"Resume it with {optimizer}"]
