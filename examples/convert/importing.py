"""Turns another system's run into zerocore's: sorts its tensors into parameters, aliases and buffers."""

from dataclasses import replace

import torch
from xxhash import xxh3_128

from . import positions, rules
from .errors import require, some
from .options import Names, Options, read_names
from .stand_ins import require_plain
from .state import Foreign, Parameter, Run
from .tensors import Filled, Lazy, Stored, bytes_of, number

NORM_STATISTICS = ("running_mean", "running_var")
WEIGHT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def known_names(foreign: Foreign, options: Options) -> Names:
    """What --names says, or else the files."""
    saved = foreign.names
    if all("param_names" in group for group in foreign.groups):
        saved = replace(saved, groups=[list(group["param_names"]) for group in foreign.groups])
    elif all(isinstance(key, str) for group in foreign.groups for key in group["params"]):
        saved = replace(saved, groups=[list(group["params"]) for group in foreign.groups])
    saved, given = (names.without_prefix(options.strip_prefix) for names in (saved, read_names(options.names)))
    if saved.groups is not None:
        agree = given.groups is None or list(map(sorted, given.groups)) == list(map(sorted, saved.groups))
        require(agree, f"the groups in {options.names} differ from those that the optimizer saved: leave them out")
        given.groups = None
    return replace(saved, **{key: value for key, value in vars(given).items() if value is not None})


def same_storage(weights: dict[str, Lazy]) -> dict[str, str]:
    views = {name: tensor for name, tensor in weights.items() if isinstance(tensor, Stored) and tensor.numel}
    firsts: dict[Stored, str] = {}
    return {name: first for name, view in views.items() if (first := firsts.setdefault(view, name)) != name}


def same_contents(weights: dict[str, Lazy], trained: set[str]) -> dict[str, str]:
    """Untrained tensors that copy another. Constant ones are alike without being tied, as fresh norms are."""
    shapes = {tensor.shape for name, tensor in weights.items() if name not in trained}
    firsts: dict[tuple, str] = {}
    tied = {}
    for name in sorted((name for name in weights if weights[name].shape in shapes), key=lambda n: n not in trained):
        digest, varies = xxh3_128(), False
        for block in weights[name].blocks():
            digest.update(bytes_of(block))
            varies = varies or bool(block.min() != block.max())
        first = firsts.setdefault((weights[name].shape, digest.digest()), name)
        if varies and first != name and name not in trained:
            tied[name] = first
    return tied


def infer_groups(foreign: Foreign, weights: dict[str, Lazy], used: list[rules.Rule], in_order: bool) -> list[list[str]]:
    shapes = {name: tensor.shape for name, tensor in weights.items()}
    moments = [
        [foreign.state.get(str(key), {}).get(rule.moments[0]) for key in group["params"]]
        for group, rule in zip(foreign.groups, used, strict=True)
    ]
    slots = [[None if tensor is None else tensor.shape for tensor in group] for group in moments]
    if not in_order:
        return positions.by_shape(slots, shapes, foreign.keeps_order)
    require(foreign.keeps_order, f"these weights were not saved in the model's order: {positions.ADVICE}")
    return positions.by_order(slots, shapes)


def trained_parameter(name: str, weight: Lazy, group: int, state: dict, rule: rules.Rule) -> Parameter:
    state = {key: value for key, value in state.items() if value is not None}
    unknown = state.keys() - {"step", *rule.moments}
    require(not unknown, f"{name!r} has state that zerocore's {rule.name} lacks: {some(sorted(unknown))}")
    if not state:
        return Parameter(weight, True, group, 0, dict.fromkeys(rule.moments, Filled(torch.float32, weight.shape)))
    moments = {key: state[key] for key in rule.moments}
    for key, moment in moments.items():
        shapes = f"{name!r} has the shape {list(weight.shape)}, but its {key} has {list(moment.shape)}"
        require(moment.shape == weight.shape, f"{shapes}: the names are in another order, or it is another model")
        require(moment.dtype in WEIGHT_TYPES, f"the {key} of {name!r} has the type {moment.dtype}")
    # SGD, Lion and Muon need not count. To them it matters at most whether there has been a step.
    steps = number(state["step"] if rule is rules.ADAM else state.get("step", 1))
    require(steps >= 0 and steps.is_integer(), f"{name!r} has had {steps} steps")
    return Parameter(weight, True, group, int(steps), moments)


def add_averages(parameters: dict[str, Parameter], saved: dict[str, Lazy], tied: dict[str, str], prefix: str) -> None:
    """AveragedModel puts "module." before each name."""
    found = {name.removeprefix("module.").removeprefix(prefix): tensor for name, tensor in saved.items()}
    found |= {name.removeprefix(prefix): tensor for name, tensor in saved.items()}
    found = {tied[name]: tensor for name, tensor in found.items() if name in tied} | found
    for name, parameter in parameters.items():
        if parameter.trainable:
            require(name in found, f"the moving average lacks {name!r}: it has {some(saved)}")
            fits = found[name].shape == parameter.weight.shape and found[name].dtype in WEIGHT_TYPES
            require(fits, f"the moving average of {name!r} is {found[name].dtype} of shape {list(found[name].shape)}")
            parameter.average = found[name]


def to_run(foreign: Foreign, options: Options) -> tuple[Run, list[str]]:
    """The run, and lines for the report."""
    require_plain(foreign.state, "the optimizer's state")
    identified, names = rules.identify_each(foreign.groups, options), known_names(foreign, options)
    used, rule_names = [rule for rule, _ in identified], [name for _, name in identified]
    tensors = {name.removeprefix(options.strip_prefix): tensor for name, tensor in foreign.weights.items()}
    require(len(tensors) == len(foreign.weights), "two names are the same after --strip-prefix")

    def is_buffer(name: str) -> bool:
        listed = name.rpartition(".")[2] in NORM_STATISTICS if names.buffers is None else name in names.buffers
        return listed or not tensors[name].dtype.is_floating_point

    buffers = {name: tensor for name, tensor in tensors.items() if is_buffer(name)}
    weights = {name: tensor for name, tensor in tensors.items() if name not in buffers}
    tied = same_storage(weights) if names.tied is None else names.tied
    for alias, name in tied.items():
        if alias in weights:  # safetensors keeps one of the names, and not always the first
            weights.setdefault(name, weights.pop(alias))

    groups = names.groups or infer_groups(foreign, weights, used, options.in_order)
    sizes, saved_sizes = list(map(len, groups)), [len(group["params"]) for group in foreign.groups]
    require(sizes == saved_sizes, f"the optimizer's groups have {saved_sizes} parameters, but {sizes} are named")
    parameters: dict[str, Parameter] = {}
    for index, group in enumerate(foreign.groups):
        for key, listed in zip(group["params"], groups[index], strict=True):
            name = tied.get(listed, listed)
            require(name in weights, f"the optimizer has {name!r}, but the model's real weights are {some(weights)}")
            require(name not in parameters, f"the optimizer has {name!r} twice, or two of its states fit only that")
            parameters[name] = trained_parameter(
                name, weights[name], index, foreign.state.get(str(key), {}), used[index]
            )
    stray = foreign.state.keys() - {str(key) for group in foreign.groups for key in group["params"]}
    require(not stray, f"the optimizer has state for {some(sorted(stray))}, which no group lists")

    if foreign.copies_ties and names.tied is None:
        tied |= same_contents(weights, set(parameters))
    untrained = {name: Parameter(weights[name]) for name in weights if name not in parameters and name not in tied}
    parameters |= untrained
    for name, parameter in parameters.items():
        require(parameter.weight.dtype in WEIGHT_TYPES, f"{name!r} is {parameter.weight.dtype}, and masters are fp32")

    if foreign.average is not None:
        add_averages(parameters, foreign.average, tied, options.strip_prefix)

    lists = {
        "Untrainable, being in no group": untrained,
        "Tied": [f"{alias} = {name}" for alias, name in tied.items()],
        "Buffers": buffers,
    }
    report = [f"Read {foreign.origin}", *(f"{label}: {some(entries)}" for label, entries in lists.items() if entries)]
    if foreign.left_out:
        report.append(f"Left out: {some(foreign.left_out, 100)}")
    if unused := rules.unused_settings(used, foreign.groups):
        report.append(f"Left out of the groups: {'; '.join(unused)}")
    report.append(f"Resume it with {rules.policy_name(rule_names)}")
    if scaling := ", ".join(f".{key} = {value:.15g}" for key, value in foreign.scaler.options.items()):
        report.append(f"Its loss scale follows zc::DynamicScale({{{scaling}}})")
    if foreign.average is not None:
        report.append("It has a moving average of the weights, so set Options::average_decay")
    settings = [rules.to_fields(rule, group) for rule, group in zip(used, foreign.groups, strict=True)]
    moments = list(dict.fromkeys(moment for rule in used for moment in rule.moments))
    return Run(rule_names, moments, settings, parameters, foreign.scaler.fields, buffers), report
