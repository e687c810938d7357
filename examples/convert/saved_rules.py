"""Which update rule each group of a zerocore checkpoint is of, and whether PyTorch would continue it alike."""

from . import index as indexes
from .errors import Refusal, require, some
from .options import Options
from .rules import ADAM, BY_NAME, LION, MUON, PYTORCH_CLASSES, SGD

# The moments and the fields of each built-in rule.
TRACES = {
    "AdamW": (ADAM.moments, ADAM.fields),
    "Adam": (ADAM.moments, ADAM.fields),
    "Lamb": (ADAM.moments, ADAM.fields),
    "Sgd": (SGD.moments, SGD.fields),
    "Lion": (LION.moments, LION.fields),
    "Muon": (MUON.moments, MUON.fields),
}
LAMBS_EPS = 1e-6  # its default. Adam's is 1e-8


def fitting(index: dict, group: int) -> list[str]:
    """The built-in rules that would have saved what this group has."""
    entries = (entry for entry in index["parameters"].values() if entry["trainable"] and entry["group"] == group)
    saved = {frozenset(indexes.moments_of(index, entry)) for entry in entries}
    keys = index["groups"][group].keys() - {"polar_express"}
    return [rule for rule, (moments, fields) in TRACES.items() if keys == fields and saved <= {frozenset(moments)}]


def with_stated(index: dict, options: Options) -> dict:
    """--rule names the groups that it fits and that have no name. With --allow-loss rules it also replaces names."""
    if options.rule is None:
        return index
    rules, known = list(index["rules"]), []
    for group, saved in enumerate(rules):
        fits = fitting(index, group)
        known.append(saved or " or ".join(fits) or "a rule that is not built in")
        if options.rule in fits and (saved is None or "rules" in options.allow_loss):
            rules[group] = options.rule
    require(options.rule in rules, f"the checkpoint is of {' and '.join(dict.fromkeys(known))}, not {options.rule}")
    return index | {"rules": rules}


def refuse_other(rule: str, index: dict, fits: list[str]) -> None:
    alike = next((name for name in BY_NAME if set(BY_NAME[name].moments) == set(index["moments"])), None)
    require(
        alike, f"the checkpoint is of {rule}, not of AdamW, Adam, Sgd, Lion or Muon: its moments are {index['moments']}"
    )
    advice = f". To change the rule on purpose, pass --rule {alike} --allow-loss rules" if alike in fits else ""
    raise Refusal(f"the checkpoint is of {rule}, which {PYTORCH_CLASSES[alike]} would continue differently{advice}")


def unnamed(index: dict, group: int) -> str | None:
    """What the evidence gives for a group with no name. None means AdamW or Adam, as far as it shows."""
    fits, doubt = fitting(index, group), "the checkpoint does not name its rule"
    if not fits:
        refuse_other(f"a rule with the settings {some(index['groups'][group], 10)}", index, fits)
    advice = f"If it does update as {' or '.join(rule for rule in fits if rule in BY_NAME)} does, say so with --rule"
    own = index["policies"].get("Update")
    require(not own, f"{doubt}, which has state that no built-in one has: {some(own or ())}. {advice}")
    require(
        "Lamb" not in fits or index["groups"][group]["eps"] != LAMBS_EPS,
        f"{doubt}, and its eps is the default of Lamb, which torch.optim.AdamW would continue differently. {advice}",
    )
    return fits[0] if len(fits) == 1 else None


def for_pytorch(index: dict) -> tuple[list[str | None], list[str]]:
    """Each group's rule, all Muon or of one other kind that PyTorch has, and lines for the report."""
    several = "the checkpoint has several update rules{}, and an optimizer of PyTorch's has one"
    named = f" ({some(sorted(set(filter(None, index['rules']))))})" if any(index["rules"]) else ""
    if not any("ns_steps" in group for group in index["groups"]):
        require(not any("moments" in entry for entry in index["parameters"].values()), several.format(named))
    rules = [saved or unnamed(index, group) for group, saved in enumerate(index["rules"])]
    for group, rule in enumerate(rules):
        if rule is not None and rule not in BY_NAME:
            refuse_other(rule, index, fitting(index, group))
        require(rule is None or rule in fitting(index, group), f"the checkpoint's {rule} is not the built-in one")
    require(len({BY_NAME[rule or "Adam"] for rule in rules} - {MUON}) <= 1, several.format(named))
    for name, entry in index["parameters"].items():
        if entry["trainable"] and rules[entry["group"]] == "Muon":
            whole = len(entry["shape"]) == 2 and "matrices" not in entry
            require(whole, f"Muon took {name!r} as the matrices that it declares, which torch.optim.Muon cannot")
    if None in rules:
        return rules, [
            "warning: the checkpoint does not name its rule. The result is right for a run of AdamW or Adam, and "
            "wrong for one of Lamb, which saves the same. Say which it was with --rule"
        ]
    if "Muon" in rules and index["version"] < 3:
        return rules, [
            "warning: this format version does not say whether Muon took a parameter as several matrices. If it did, "
            "torch.optim.Muon will continue differently"
        ]
    guessed = None in index["rules"]
    return rules, [f"The checkpoint does not name its rule. Its moments and settings are {rules[0]}'s"] * guessed
