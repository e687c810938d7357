"""The optimizer."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from . import _core, checkpoints, meta, pretrained, ranks, state_dicts
from . import groups as grouping
from . import layers as layering
from .attachment import NO_WRAPPER, WRAPPERS, Attachment, attachments
from .checkpoints import LoadResult, Location
from .declarations import Declarations, Matrices, Part
from .errors import CheckpointError, UsageError, some
from .gradients import NO_GRAD_SCALER
from .step_result import StepResult

BASE_WEIGHTS = ("saved", "named", "named_if_large")  # in the order of the C++ enumeration
AUTO = (
    "learning_rate",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "weight_decay",
    "max_grad_norm",
    "warmup_steps",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "max_steps",
    "fp16",
    "bf16",
)


def read_deepspeed(source: Location | Mapping[str, Any], auto: Mapping[str, Any]) -> _core.Config:
    try:
        text = json.dumps(source).encode() if isinstance(source, Mapping) else Path(source).read_bytes()
    except (OSError, TypeError) as error:
        raise UsageError(f"the DeepSpeed configuration cannot be read: {error}") from error
    return _core.Config.from_deepspeed(text, dict(auto))


def place(model: nn.Module, wanted: str | None) -> torch.device:
    """Where the model is to compute. One that is there only in part is moved."""
    real = [parameter.device for parameter in model.parameters() if not parameter.is_meta]
    if wanted not in (None, "host", "cuda"):
        raise UsageError(f"the device must be host or cuda, not {wanted!r}")
    if real and wanted in (None, "cuda" if real[0].type == "cuda" else "host"):
        return real[0]
    if wanted == "cuda" and not torch.cuda.is_available():
        raise UsageError('the device is "cuda", but PyTorch finds no GPU')
    device = ranks.local_gpu() if wanted != "host" and torch.cuda.is_available() else torch.device("cpu")
    model._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))
    return device


class Optimizer(torch.optim.Optimizer):
    """Shards a module's optimizer state, gradients and weights over the ranks, and trains it in mixed precision.

    All ranks construct theirs together, and start from rank 0's weights. A method that is called *collective* must be
    called on all ranks.

    Args:
        model: The module itself, with no DistributedDataParallel around it.
        groups: Parameter groups, as for torch.optim. Each may have a "rule". One without "params" takes the rest.
        process_group: By default the default group, which is started from torchrun's environment if need be.
        weights: Safetensors to start from: a file, an index, or a folder. It suits a model on the meta device.
        layers: The modules, or their classes, that stage 3 gathers one at a time. By default it finds them.
        keep_fp32: The names of parameters that stay in fp32 in every precision.
        matrices: For Muon, the matrices that a fused parameter holds: `{name: [(rows, columns, count), ...]}`.
        along_columns: The names of those whose matrices lie side by side.
        parts: For tensor parallelism, which Part of a larger tensor a parameter is.
        sum_over_parts: The names of whole parameters whose gradients the tensor-parallel ranks add, and do not average.
        owners: The ranks that hold a parameter or a module, such as an expert. Elsewhere it may be on the meta device.
        pipeline_stages: How many stages those owners form, if they form a pipeline.
        settings: Those of the C++ Config, such as stage, precision, rule and max_grad_norm, and those of the rule, such
            as lr, betas and weight_decay.
    """

    def __init__(
        self,
        model: nn.Module,
        groups: Iterable[grouping.Group] | None = None,
        *,
        process_group: dist.ProcessGroup | None = None,
        weights: Location | None = None,
        layers: Collection[type | nn.Module] | None = None,
        keep_fp32: Collection[str] = (),
        matrices: Matrices | None = None,
        along_columns: Collection[str] = (),
        parts: Mapping[str, Part] | None = None,
        sum_over_parts: Collection[str] = (),
        owners: Mapping[str, Collection[int]] | None = None,
        pipeline_stages: int | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(
                "the first argument must be the model itself, and not its parameters: give those in groups="
            )
        if any(isinstance(module, WRAPPERS) for module in model.modules()):
            raise UsageError(NO_WRAPPER)
        self.model = model = getattr(model, "_orig_mod", model)  # from inside torch.compile's wrapper
        if (earlier := attachments.get(model)) and "_apply" in model.__dict__:
            earlier.close(model)

        config: _core.Config = settings.pop("_config", None) or _core.Config()
        common = {
            key: settings.pop(key)
            for key in list(settings)
            if key in {*grouping.SETTINGS, *grouping.FIXED, *grouping.IMPLEMENTATION}
        }
        device = place(model, settings.pop("device", None))
        config.change(settings | {"device": "cuda" if device.type == "cuda" else "host"})
        self.deepspeed = config.deepspeed
        """What the DeepSpeed file said, if the optimizer was built from one."""
        arranged = grouping.arrange(model, groups, common, config.rule, split="rule" in settings)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        group = ranks.join(process_group, device, config.timeout)
        unset = meta.give_placeholders(model, device)
        holders = {name: sorted(members) for name, members in (owners or {}).items()}
        declared = Declarations(
            keep_fp32, matrices or {}, along_columns, parts or {}, sum_over_parts, holders, pipeline_stages
        )
        self._attachment = Attachment(model, config, arranged, group, layers, declared, weights is None)
        self._attachment.unset = unset
        if weights is None:
            self._attachment.agree_on_unset(unset, group)
        if device.type == "cuda":
            torch.cuda.empty_cache()  # what the module's own weights took

        self._complete = False
        final = self._as_in_the_core(arranged)
        super().__init__(
            final, {key: value for key, value in final[0].items() if all(key in g for g in final) and key != "params"}
        )
        self._complete = True
        self._follow_schedule()
        self.last_step: StepResult | None = None
        if weights is not None:
            self.import_weights(weights)

    @classmethod
    def from_deepspeed(cls, model: nn.Module, config: Location | Mapping[str, Any], **keywords: Any) -> "Optimizer":
        """Reads a DeepSpeed file, or such a dict. The optimizer follows its scheduler by itself.

        Keywords of TrainingArguments, such as learning_rate and max_steps, say what "auto" stands for. Any others are
        the constructor's, and win over the file.
        """
        auto = {key: keywords.pop(key) for key in AUTO if key in keywords}
        return cls(model, _config=read_deepspeed(config, auto), **keywords)

    @property
    def rank(self) -> int:
        return self._native.rank

    @property
    def ranks(self) -> int:
        return self._native.ranks

    @property
    def loss_scale(self) -> float:
        return self._native.loss_scale

    @property
    def applied_steps(self) -> int:
        """It counts on from a checkpoint."""
        return self._native.applied_steps

    @property
    def rules(self) -> dict[str, str]:
        """The rule that updates each trainable parameter."""
        trainable = [name for name in self._attachment.parameters if name in self._attachment.trainable]
        return {name: self.param_groups[self._native.group_of(name)]["rule"] for name in trainable}

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times the loss scale. Call `backward()` on the result. Only f16 needs it."""
        return self._native.scale(loss)

    def step(self, closure: Callable[[], Any] | None = None, *, gradient_factor: float = 1) -> StepResult:  # type: ignore[override]
        """Collective. Sums over passes, averages over ranks, unscales, clips and updates. It drops the gradients.

        If any gradient is not finite, all ranks skip the step.
        """
        if closure is not None:
            with torch.enable_grad():
                closure()
        self._attachment.require_values()
        self.last_step = StepResult(self._with_settings().step(gradient_factor))
        self._follow_schedule()
        return self.last_step

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients that no step has taken. It is collective if there are any."""
        self._attachment.between_calls().zero_grad()

    def discard_gradients(self) -> StepResult:
        """Stands in for `step` on this rank, as after an error. All ranks drop their gradients."""
        return StepResult(self._attachment.between_calls().discard_gradients())

    def barrier(self, timeout: float | None = None) -> None:
        """Collective. A rank that waits in it serves the gathers and reductions that the others still ask for."""
        self._native.barrier(timeout)

    def gathered(self, module: nn.Module | None = None) -> AbstractContextManager[None]:
        """Keeps the weights of a module, or of the whole model, gathered inside a `with` block."""
        return layering.gathered(layering.layers_of((self.model if module is None else module).parameters()))

    def memory(self) -> dict[str, int]:
        """This rank's bytes, by kind (weights, gradients, masters, moments, buffers) and by place (host, device, disk)."""
        return self._native.memory()

    def read(self, name: str) -> torch.Tensor:
        """Collective. A parameter's whole fp32 master, on the CPU."""
        return self._native.read(name, _core.MASTER)

    def read_moment(self, name: str, moment: str) -> torch.Tensor:
        """Collective. One of a parameter's moments, such as "exp_avg"."""
        if (of_rows := self._native.row_moment(name)) and moment == of_rows[0]:
            return self._native.read_row_moment(name)
        if moment not in (moments := self._native.moments(name)):
            raise UsageError(f"{name!r} has no moment {moment!r}, but {some(moments) or 'none at all'}")
        return self._native.read(name, moments.index(moment))

    def write(self, name: str, values: torch.Tensor) -> None:
        """Collective, between steps, with the same values on all ranks. Sets a master and its weight."""
        self._attachment.between_calls().write(name, _core.MASTER, values, False)
        self._attachment.unset = [other for other in self._attachment.unset if other != name]

    def freeze(self, name: str) -> None:
        """Between steps, on all ranks. Stops training a parameter until `unfreeze`."""
        self._native.set_frozen(name, True)

    def unfreeze(self, name: str) -> None:
        self._native.set_frozen(name, False)

    def use_average(self, using: bool = True) -> None:
        """Collective. Puts the moving average in the weights' place, or takes it out. It needs `average_decay`."""
        self._attachment.between_calls().use_average(using)

    def sleep(self, keep_weights: bool = False) -> None:
        """Collective. Gives the GPU's memory back until `wake`."""
        self._attachment.between_calls().sleep(keep_weights)

    def wake(self) -> None:
        self._native.wake()

    def save(
        self,
        folder: Location,
        user_data: Any = None,
        *,
        base_weights: str = "named_if_large",
        allow_non_finite: bool = False,
        in_background: bool = False,
    ) -> _core.BackgroundSave:
        """Collective, between steps. Saves all that resuming needs, on any number of ranks.

        Args:
            user_data: This rank's own: bytes, or tensors, numbers and text in containers.
            base_weights: "saved" stores the weights that need no gradient. "named" stores only their checksums, and
                "named_if_large" does so if they outnumber the others, as under LoRA.
            in_background: Returns once the state is copied. Call `wait()` on the result, on all ranks.
        """
        if base_weights not in BASE_WEIGHTS:
            raise UsageError(f"base_weights must be one of {some(list(BASE_WEIGHTS))}, not {base_weights!r}")
        self._attachment.require_values()
        return self._with_settings().save(
            Path(folder),
            checkpoints.encode(user_data),
            allow_non_finite,
            BASE_WEIGHTS.index(base_weights),
            in_background,
        )

    def load(self, folder: Location, **options: bool) -> LoadResult:
        """Collective. Restores a checkpoint. The options are those of the C++ LoadOptions, such as allow_missing."""
        return self._loaded(folder, self._with_settings().load(Path(folder), checkpoints.load_options(options)), {})

    def load_newest(self, root: Location, **options: bool) -> LoadResult | None:
        """Collective. Loads the newest sound checkpoint in a folder of several. None if no save there ever ended."""
        newest = self._with_settings().load_newest(Path(root), checkpoints.load_options(options))
        return newest and self._loaded(*newest)

    def keep_last_checkpoints(self, root: Location, count: int) -> None:
        """Collective. Removes this run's older checkpoints, once the last `count` have been read back whole."""
        self._native.keep_last_checkpoints(Path(root), count)

    def import_weights(self, path: Location, *, allow_missing: bool = False, allow_extra: bool = False) -> list[str]:
        """Collective. Reads each rank's shards from safetensors. Returns the parameters that the files lack."""
        if not Path(path).exists():
            raise CheckpointError(
                f"{str(path)!r} does not exist. Fetch a model with huggingface_hub.snapshot_download()"
            )
        return pretrained.load(self._attachment, self.model, Path(path), allow_missing, allow_extra)

    def save_pretrained(
        self, folder: Location, *, dtype: torch.dtype | None = None, max_file_bytes: int = 5_000_000_000
    ) -> None:
        """Collective. Writes the masters as transformers or PEFT loads them, by default in the model's first type."""
        self._attachment.require_values()
        pretrained.save(self._attachment, self.model, Path(folder), dtype, max_file_bytes)

    def state_dict(self) -> dict[str, Any]:
        """Collective. The whole state, on every rank, laid out as torch.optim's. `save` needs no such memory."""
        return state_dicts.gather(self._attachment, self.param_groups)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective. It also takes the state of torch.optim's optimizer of the same rule."""
        state_dicts.scatter(self._attachment, self.param_groups, state_dict)
        self._follow_schedule()

    def close(self) -> None:
        """Collective. Gives the module its masters as ordinary parameters, and frees the rest."""
        self._attachment.close(self.model)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._complete:
            raise UsageError("groups are fixed when the optimizer is built: freeze() what is to train only later")
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        raise UsageError("this optimizer cannot be pickled or copied, since its state is sharded: use save()")

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler.step asks this first."""
        raise UsageError(NO_GRAD_SCALER)

    @property
    def _native(self) -> _core.Training:
        return self._attachment.core

    def _as_in_the_core(self, arranged: list[grouping.Group]) -> list[grouping.Group]:
        """With the settings that were left to their defaults, and the groups that a DeepSpeed file has added."""
        final = [{k: v for k, v in group.items() if k not in grouping.SETTINGS} | {"params": []} for group in arranged]
        final += [{"params": []} for _ in range(len(final), self._native.group_count)]
        names = {id(self._attachment.parameters[name]): name for name in self._attachment.trainable}
        for number, group in enumerate(arranged):
            for parameter in group["params"]:
                home = self._native.group_of(names[id(parameter)]) if id(parameter) in names else number
                final[home]["params"].append(parameter)
        return [group | self._settings_of(number) for number, group in enumerate(final)]

    def _settings_of(self, number: int) -> dict[str, Any]:
        return grouping.in_torch_terms(self._native.settings(number)) | {"rule": self._native.rule(number).lower()}

    def _with_settings(self) -> _core.Training:
        """Hands over what the program or a scheduler has changed in `param_groups`."""
        core = self._attachment.between_calls()
        for number, group in enumerate(self.param_groups):
            for name, value in grouping.in_core_terms(group).items():
                core.set_setting(number, name, value)
        return core

    def _follow_schedule(self) -> None:
        if self.deepspeed is not None and self.deepspeed.has_scheduler:
            self._native.follow_schedule(self.deepspeed, self.applied_steps)
            for number, group in enumerate(self.param_groups):
                group["lr"] = self._native.settings(number)["lr"]

    def _loaded(self, folder: Location, found: _core.LoadResult, skipped: dict[Path, str]) -> LoadResult:
        for number, group in enumerate(self.param_groups):
            group.update(self._settings_of(number))
        self._follow_schedule()
        self._attachment.unset = [name for name in self._attachment.unset if name in found.missing]
        return checkpoints.load_result(folder, found, self.rank, skipped)
