"""From TrainingArguments, and a DeepSpeed file if there is one, to the optimizer's settings."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from transformers import TrainingArguments

from .. import _core
from ..checkpoints import Location
from ..errors import UsageError
from ..groups import FIXED, SETTINGS
from ..optimizer import AUTO, read_deepspeed

File = Location | Mapping[str, Any] | None

REFUSED = {
    "deepspeed": "give the file to the Trainer as zerocore= instead",
    "fsdp": "zerocore shards the model itself",
    "parallelism_config": "the Trainer's ranks must all be data-parallel",
    "auto_find_batch_size": "ranks that run out of memory at different times cannot agree on a size",
    "save_on_each_node": "a checkpoint needs a file system that all ranks share",
    "optim_target_modules": "it is for optimizers that zerocore does not have",
}
OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd")
RULES = {torch.optim.AdamW: "adamw", torch.optim.Adam: "adam", torch.optim.SGD: "sgd"}
# The file's keys that an argument stands for. Only the Trainer can act on the first two.
KEYS = {
    "per_device_train_batch_size": "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "max_grad_norm": "gradient_clipping",
    "learning_rate": "optimizer.params.lr",
    "weight_decay": "optimizer.params.weight_decay",
    "adam_epsilon": "optimizer.params.eps",
    "bf16": "bf16.enabled",
    "fp16": "fp16.enabled",
}


def is_given(args: TrainingArguments, name: str) -> bool:
    return getattr(args, name) != type(args).__dataclass_fields__[name].default


def configure(args: TrainingArguments, file: File, max_steps: int) -> _core.Config:
    """Refuses an argument that cannot be honoured, by its name."""
    for name, reason in REFUSED.items():
        if getattr(args, name, None):
            raise UsageError(f"the training argument {name} cannot be used with zerocore: {reason}")
    if args.n_gpu > 1:
        raise UsageError(
            f"one process sees {args.n_gpu} GPUs, but each needs a process of its own: start with torchrun"
        )
    if int(os.environ.get("WORLD_SIZE", "1")) > args.world_size:
        raise UsageError("the Trainer has not joined torchrun's other processes: on CPUs, set use_cpu=True")
    from_arguments = {
        "precision": "bf16" if args.bf16 else "f16" if args.fp16 else "f32",
        "max_grad_norm": args.max_grad_norm if args.max_grad_norm > 0 else None,
    }
    if file is None:
        config = _core.Config()
    else:
        auto = {name: getattr(args, name) for name in AUTO} | {"max_steps": max_steps}
        config = read_deepspeed(file, auto)
    if (read := config.deepspeed) is not None:
        require_agreement(args, read)
        if any(read.value(f"{block}.enabled") for block in ("bf16", "bfloat16", "fp16")):
            del from_arguments["precision"]
        if read.value("gradient_clipping") is not None:
            del from_arguments["max_grad_norm"]
    config.change(from_arguments)
    if not (read and read.has_optimizer) and args.optim not in OPTIMIZERS:
        raise UsageError(
            f"the training argument optim is {args.optim.value!r}, but with zerocore must be one of {', '.join(OPTIMIZERS)}. "
            'For another rule or 8-bit moments, set "rule" or "moments" in zerocore_options'
        )
    for name, precision in (("bf16_full_eval", "bf16"), ("fp16_full_eval", "f16")):
        if getattr(args, name) and config.precision != precision:
            raise UsageError(
                f"the training argument {name} cannot be used here: the model is evaluated in {config.precision}"
            )
    return config


def require_agreement(args: TrainingArguments, file: _core.DeepSpeedFile) -> None:
    """What the file spells out wins over an argument's default, but never over a value that was given."""
    for number, (name, key) in enumerate(KEYS.items()):
        value = file.value(key)
        if value is not None and value != getattr(args, name) and (number < 2 or is_given(args, name)):
            raise UsageError(
                f'the training argument {name} is {getattr(args, name)}, but the DeepSpeed file has {key} = {value}: make them equal, or write "auto"'
            )
    total = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    if file.value("train_batch_size") not in (None, "auto", total):
        raise UsageError(
            f"the DeepSpeed file's train_batch_size is {file.value('train_batch_size')}, but per_device_train_batch_size, gradient_accumulation_steps and the ranks make {total}"
        )
    if file.has_optimizer:
        betas = file.value("optimizer.params.betas")
        for position, name in enumerate(("adam_beta1", "adam_beta2") if isinstance(betas, list) else ()):
            if is_given(args, name) and betas[position] != getattr(args, name):
                raise UsageError(
                    f"the training argument {name} is {getattr(args, name)}, but the DeepSpeed file's betas are {betas}"
                )
        if args.optim not in OPTIMIZERS[:2]:
            raise UsageError(
                "the training argument optim is set, but the DeepSpeed file has an optimizer too: remove one"
            )
    if file.has_scheduler and is_given(args, "lr_scheduler_type"):
        raise UsageError(
            "the training argument lr_scheduler_type is set, but the DeepSpeed file has a scheduler too: remove one"
        )


def groups_of(optimizer: torch.optim.Optimizer, other_rule: str | None) -> list[dict[str, Any]]:
    """The groups of the optimizer that the stock Trainer would have used. `other_rule` replaces its rule."""
    if type(optimizer) not in RULES:
        raise UsageError(
            f"zerocore has no rule for the optimizer {type(optimizer).__name__}, which was given in `optimizers` or by create_optimizer()"
        )
    groups = []
    for group in optimizer.param_groups:
        if other_rule is None:
            groups.append(group | {"rule": "adamw" if group.get("decoupled_weight_decay") else RULES[type(optimizer)]})
        else:
            kept = {"lr", "weight_decay", *FIXED, *(["betas", "eps"] if other_rule not in ("lion", "sgd") else [])}
            groups.append({key: value for key, value in group.items() if key not in SETTINGS or key in kept})
    return groups
