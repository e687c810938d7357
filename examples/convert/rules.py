"""Between the groups of torch.optim and the settings of zerocore's update rules."""

import math
from dataclasses import dataclass

from .errors import Refusal, require, some
from .options import Options
from .state import Fields
from .tensors import number


@dataclass(frozen=True)
class Rule:
    name: str
    moments: tuple[str, ...]
    settings: tuple[str, ...]  # as torch.optim names them


ADAM = Rule("Adam", ("exp_avg", "exp_avg_sq"), ("lr", "betas", "eps", "weight_decay"))
SGD = Rule("Sgd", ("momentum_buffer",), ("lr", "momentum", "dampening", "nesterov", "weight_decay"))
LION = Rule("Lion", ("exp_avg",), ("lr", "betas", "weight_decay"))
RULES = [ADAM, SGD, LION]

# Switches that change the update, each with the only value that zerocore's rules have.
SWITCHES = {"amsgrad": False, "maximize": False, "bias_correction": True, "caution": False}
# What names things, picks an implementation or belongs to a scheduler.
HARMLESS = {
    *("params", "param_names", "name", "step", "decoupled_weight_decay"),
    *("foreach", "fused", "capturable", "differentiable"),
    *("initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"),
}


def identify(groups: list[dict], options: Options) -> Rule:
    """The files do not name the optimizer's class, so its settings have to tell."""
    require(groups, "the optimizer has no groups")
    keys = {key for group in groups for key in group}
    rule = next((rule for rule in RULES if keys.issuperset(rule.settings)), None)
    if rule is None:
        raise Refusal(
            f"the optimizer is not AdamW, Adam, SGD or Lion: its settings are {some(sorted(keys - HARMLESS))}"
        )
    for group in groups:
        for key, only in SWITCHES.items():
            require(group.get(key, only) == only, f"the optimizer has {key}={group.get(key)}, which zerocore lacks")
    unknown = sorted(keys - {*rule.settings, *SWITCHES, *HARMLESS, *options.ignore_setting})
    require(
        not unknown,
        f"the optimizer has settings that zerocore's {rule.name} lacks: {some(unknown)}. "
        "If its update does not use one, pass --ignore-setting for it",
    )
    if options.rule:
        require(options.rule.startswith(rule.name), f"the optimizer has {rule.name}'s settings, not {options.rule}'s")
    elif rule is ADAM:
        require(
            keys & {"amsgrad", "bias_correction"},
            "the optimizer is not PyTorch's or DeepSpeed's Adam, and may be RAdam or another rule with the same state. "
            "If it does update as AdamW or Adam does, say which with --rule",
        )
    return rule


def policy_name(rule: Rule, groups: list[dict], asked: str | None) -> str:
    """What the resuming program has to use. Adam and AdamW load each other's checkpoints."""
    if rule is not ADAM:
        return f"zc::{rule.name}"
    decaying = [group for group in groups if number(group["weight_decay"])] or groups[:1]
    kinds = {group.get("decoupled_weight_decay") for group in decaying}
    require(len(kinds) == 1, "the groups differ in decoupled_weight_decay, and an optimizer of zerocore has one rule")
    saved = {True: "AdamW", False: "Adam", None: asked}[kinds.pop()]
    require(asked in (None, saved), f"the optimizer is {saved}, not {asked}")
    return f"zc::{saved}" if saved else "zc::AdamW or zc::Adam, as the run did: the files do not say which"


def to_fields(rule: Rule, group: dict) -> Fields:
    fields: Fields = {}
    for key in rule.settings:
        if key == "betas":
            fields["beta1"], fields["beta2"] = map(number, group[key])
        else:
            fields[key] = bool(group[key]) if key == "nesterov" else number(group[key])
    require(all(map(math.isfinite, fields.values())), f"a group has a setting that is not finite: {fields}")
    return fields


def to_group(rule: Rule, fields: Fields) -> dict:
    """It leaves out decoupled_weight_decay, so the class that loads it decides, as the policy does here."""
    group: dict = dict(fields)
    if "beta1" in group:
        group["betas"] = group.pop("beta1"), group.pop("beta2")
    require(group.keys() == set(rule.settings), f"the checkpoint is of a rule with other settings: {some(fields)}")
    return group | {ADAM: {"amsgrad": False, "maximize": False}, SGD: {"maximize": False}, LION: {}}[rule]
