"""Between the groups of torch.optim and the settings of zerocore's update rules."""

import math
from dataclasses import dataclass, replace

from .errors import Refusal, require, some
from .options import Options
from .stand_ins import require_plain
from .state import Fields
from .tensors import Lazy, number

RENAMED = {
    "betas": ("beta1", "beta2"),
    "ns_coefficients": ("ns_a", "ns_b", "ns_c"),
    "adjust_lr_fn": ("match_rms_adamw",),
}


@dataclass(frozen=True)
class Rule:
    name: str
    moments: tuple[str, ...]
    settings: tuple[str, ...]  # as torch.optim names them

    @property
    def fields(self) -> set[str]:
        """The settings, as zerocore names them."""
        return {name for key in self.settings for name in RENAMED.get(key, (key,))}


ADAM = Rule("Adam", ("exp_avg", "exp_avg_sq"), ("lr", "betas", "eps", "weight_decay"))
SGD = Rule("Sgd", ("momentum_buffer",), ("lr", "momentum", "dampening", "nesterov", "weight_decay"))
LION = Rule("Lion", ("exp_avg",), ("lr", "betas", "weight_decay"))
MUON = Rule(
    "Muon",
    SGD.moments,
    ("lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn"),
)
RULES = [ADAM, SGD, LION, MUON]
BY_NAME = {"AdamW": ADAM, "Adam": ADAM, "Sgd": SGD, "Lion": LION, "Muon": MUON}
PYTORCH_CLASSES = {
    "AdamW": "torch.optim.AdamW",
    "Adam": "torch.optim.Adam",
    "Sgd": "torch.optim.SGD",
    "Lion": "a Lion like lion-pytorch's",
    "Muon": "torch.optim.Muon",
    None: "torch.optim.AdamW or torch.optim.Adam, as the run did",
}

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
            f"the optimizer is not AdamW, Adam, SGD, Lion or Muon: its settings are {some(sorted(keys - HARMLESS))}"
        )
    for index, group in enumerate(groups):
        needed = group.keys() & {"params", "param_names", "decoupled_weight_decay", *rule.settings, *SWITCHES}
        require_plain({key: group[key] for key in sorted(needed)}, f"the optimizer's param_groups[{index}]")
        for key, only in SWITCHES.items():
            require(group.get(key, only) == only, f"the optimizer has {key}={group.get(key)}, which zerocore lacks")
    unknown = sorted(keys - {*rule.settings, *SWITCHES, *HARMLESS, *options.ignore_setting})
    require(
        not unknown,
        f"the optimizer has settings that zerocore's {rule.name} lacks: {some(unknown)}. "
        "If its update does not use one, pass --ignore-setting for it",
    )
    if options.rule:
        require(BY_NAME.get(options.rule) is rule, f"the optimizer has {rule.name}'s settings, not {options.rule}'s")
    elif rule is ADAM:
        require(
            keys & {"amsgrad", "bias_correction"},
            "the optimizer is not PyTorch's or DeepSpeed's Adam, and may be RAdam or another rule with the same state. "
            "If it does update as AdamW or Adam does, say which with --rule",
        )
    return rule


def names_of(rule: Rule, groups: list[dict], asked: str | None) -> list[str | None]:
    """Each group's rule. None stands for AdamW or Adam, which PyTorch's older files do not tell apart."""
    if rule is not ADAM:
        return [rule.name] * len(groups)
    saved = [{True: "AdamW", False: "Adam", None: asked}[group.get("decoupled_weight_decay")] for group in groups]
    # Without decay the two are alike, so such a group follows the others.
    decaying = {name for name, group in zip(saved, groups, strict=True) if number(group["weight_decay"])} or {saved[0]}
    found = " and ".join(sorted(map(str, decaying)))
    require(asked is None or decaying == {asked}, f"the optimizer is {found}, not {asked}")
    return saved if len(decaying) > 1 else [decaying.pop()] * len(groups)


def is_muon(group: dict) -> bool:
    return "ns_coefficients" in group


def identify_each(groups: list[dict], options: Options) -> list[tuple[Rule, str | None]]:
    """Each group's rule and its name. Muon's groups may stand beside those of one other optimizer."""
    muons, others = [group for group in groups if is_muon(group)], [group for group in groups if not is_muon(group)]
    if muons:
        identify(muons, replace(options, rule=None) if others else options)
    rule = identify(others, options) if others or not muons else MUON
    names = iter(names_of(rule, others, options.rule))
    return [(MUON, "Muon") if is_muon(group) else (rule, next(names)) for group in groups]


def policy_name(names: list[str | None]) -> str:
    """What the resuming program has to use."""
    if None in names:
        return "zc::AdamW or zc::Adam, as the run did: the files do not say which, and --rule can"
    policies = [f"zc::{name}" for name in names]
    each = f"zc::PerGroup<{', '.join(dict.fromkeys(policies))}>, with the groups {', '.join(policies)}"
    return policies[0] if len(set(names)) == 1 else each


def unused_settings(rules: list[Rule], groups: list[dict]) -> list[str]:
    """Those that say something, with each group's value. A schedule needs some, such as initial_lr."""
    used = {
        "params",
        "param_names",
        "step",
        "decoupled_weight_decay",
        *(key for rule in rules for key in rule.settings),
        *SWITCHES,
    }
    keys = dict.fromkeys(key for group in groups for key, value in group.items() if key not in used and is_set(value))
    return [f"{key} = {some(shown(group.get(key)) for group in groups)}" for key in keys]


def is_set(value: object) -> bool:
    return value is not None and value is not False


def shown(value: object) -> object:
    if isinstance(value, Lazy):
        return number(value) if value.numel == 1 else "a tensor"
    return value if isinstance(value, float | int | str | None) else "an object"


def to_fields(rule: Rule, group: dict) -> Fields:
    fields: Fields = {}
    for key in rule.settings:
        if key == "adjust_lr_fn":
            known = group[key] in (None, "original", "match_rms_adamw")
            require(known, f"the optimizer has adjust_lr_fn={group[key]!r}, which zerocore lacks")
            fields["match_rms_adamw"] = group[key] == "match_rms_adamw"
        elif key in RENAMED:
            fields |= zip(RENAMED[key], map(number, group[key]), strict=True)
        elif key == "ns_steps":
            fields[key] = int(number(group[key]))
        else:
            fields[key] = bool(group[key]) if key == "nesterov" else number(group[key])
    require(all(map(math.isfinite, fields.values())), f"a group has a setting that is not finite: {fields}")
    return fields


def to_group(name: str | None, fields: Fields) -> dict:
    """With no name it leaves out decoupled_weight_decay, so that the class that loads it decides."""
    group: dict = dict(fields)
    for key in ("betas", "ns_coefficients"):
        if RENAMED[key][0] in group:
            group[key] = tuple(group.pop(field) for field in RENAMED[key])
    if name == "Muon":
        require(not group.pop("polar_express", False), "the checkpoint has polar_express, which torch.optim.Muon lacks")
        group["adjust_lr_fn"] = "match_rms_adamw" if group.pop("match_rms_adamw") else None
    if name in ("AdamW", "Adam"):
        group["decoupled_weight_decay"] = name == "AdamW"
    switches = {ADAM: {"amsgrad": False, "maximize": False}, SGD: {"maximize": False}, LION: {}, MUON: {}}
    return group | switches[BY_NAME[name or "Adam"]]
