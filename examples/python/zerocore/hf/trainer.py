"""The hooks by which a Trainer hands its backward pass, its step and its checkpoints to zerocore."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate import Accelerator
from torch import nn
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME

from ..attachment import attachments
from ..errors import CheckpointError, TrainingStalled, UsageError, some
from ..optimizer import Optimizer
from . import arguments, resuming

if TYPE_CHECKING:
    from transformers import Trainer as Base
else:
    Base = object

logger = logging.getLogger("transformers.trainer")


class UnwrappingAccelerator(Accelerator):
    """It leaves the model and the optimizer as they are."""

    zerocore: Optimizer | None = None

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        return super().prepare_model(model, False if model in attachments else device_placement, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        return optimizer

    def backward(self, loss: torch.Tensor, **keywords: Any) -> None:
        (loss if self.zerocore is None else self.zerocore.scale(loss)).backward(**keywords)

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self.zerocore is not None and self.zerocore.last_step is not None and not self.zerocore.last_step.applied


class FileSchedule(torch.optim.lr_scheduler.LRScheduler):
    """The optimizer follows its DeepSpeed file's scheduler by itself. This shows the rates to the Trainer."""

    def get_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]


class TrainerMixin(Base):
    """Trains with zerocore. Put it before any Trainer: `class Mine(TrainerMixin, trl.SFTTrainer)`.

    Args:
        zerocore: A DeepSpeed file, or such a dict. "auto" is filled from the training arguments. Without one, those
            arguments alone choose the precision, the clipping, the rule and the schedule, at stage 2.
        zerocore_options: Keywords for `zerocore.Optimizer`, such as `{"stage": 3, "rule": "muon"}`. They win over both.
    """

    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self,
        *positional: Any,
        zerocore: arguments.File = None,
        zerocore_options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        self._file, self._options = zerocore, dict(zerocore_options or {})
        self._reported: set[str] = set()
        self._notes: dict[str, str] = {}
        super().__init__(*positional, **keywords)

    def create_accelerator_and_postprocess(self) -> None:
        arguments.configure(self.args, self._file, max(self.args.max_steps, 1))  # to refuse early
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = UnwrappingAccelerator

    def _build_accelerator_args(self, **keywords: Any) -> dict[str, Any]:
        return super()._build_accelerator_args(**keywords) | {"mixed_precision": "no"}  # The weights have 16 bits.

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if model not in attachments and not any(parameter.is_meta for parameter in model.parameters()):
            super()._move_model_to_device(model, device)

    def _prepare_for_training(self, max_steps: int, *rest: Any, **keywords: Any) -> Any:
        if not isinstance(self.optimizer, Optimizer):
            self.optimizer = self._build_optimizer(max_steps)
        self.accelerator.zerocore = self.optimizer
        return super()._prepare_for_training(max_steps, *rest, **keywords)

    def _build_optimizer(self, max_steps: int) -> Optimizer:
        config = arguments.configure(self.args, self._file, max_steps)
        file, groups = config.deepspeed, None
        if file is not None and file.has_scheduler and self.lr_scheduler is not None and not self._created_lr_scheduler:
            raise UsageError("a scheduler was given in `optimizers`, but the DeepSpeed file has one too: remove one")
        if file is None or not file.has_optimizer:
            self.create_optimizer()
            groups = arguments.groups_of(self.optimizer, self._options.get("rule"))
        elif self.optimizer is not None or self.optimizer_cls_and_kwargs is not None:
            raise UsageError("an optimizer was given in `optimizers`, but the DeepSpeed file has one too: remove one")
        options = {"device": "cuda" if self.args.device.type == "cuda" else "host"} | self._options
        optimizer = Optimizer(self.model, groups, _config=config, **options)
        if self.lr_scheduler is not None:
            self.lr_scheduler.optimizer = optimizer
            FileSchedule(optimizer)  # PyTorch's schedulers warn of an optimizer that none of them has seen built.
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        file = getattr(self.optimizer, "deepspeed", None)
        if self.lr_scheduler is None and file is not None and file.has_scheduler:
            self.lr_scheduler, self._created_lr_scheduler = FileSchedule(self.optimizer), True
        return super().create_scheduler(num_training_steps, optimizer)

    def _inner_training_loop(self, *positional: Any, **keywords: Any) -> Any:
        try:
            return super()._inner_training_loop(*positional, **keywords)
        except TrainingStalled as stall:
            self._report_step(self.state.global_step + 1, str(stall))
            limit, self.args.save_total_limit = self.args.save_total_limit, None  # An older one may be the way out.
            try:
                self._save_checkpoint(self.model, keywords.get("trial"))
                fate = f"The state was saved in checkpoint-{self.state.global_step}"
            except CheckpointError as error:
                fate = f"The state could not be saved: {error}"
            finally:
                self.args.save_total_limit = limit
            stall.args = (f"{stall}. {fate}",)
            raise

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """The step clips."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        """The step takes the norm."""

    def _maybe_log_save_evaluate(self, tr_loss: torch.Tensor, grad_norm: Any, *rest: Any, **keywords: Any) -> None:
        if (step := self.optimizer.last_step) is not None:
            grad_norm = step.grad_norm
            if not step.applied:
                self._report_step(
                    self.state.global_step,
                    f"non-finite gradients in {some(step.non_finite)}" if step.non_finite else step.outcome,
                )
            if unused := [name for name in step.without_gradient if name not in self._reported]:
                self._reported.update(unused)
                self._note(
                    "without_gradient",
                    f"at step {self.state.global_step} these got no gradient, and were left as they were: {', '.join(unused)}",
                )
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *rest, **keywords)

    def _report_step(self, number: int, cause: str) -> None:
        if (line := f"step {number} was skipped: {cause}") not in self._reported:
            self._reported.add(line)
            self._note("skipped", line)

    def _note(self, key: str, line: str) -> None:
        self._notes[key] = f"{self._notes[key]}; {line}" if key in self._notes else line
        if self.is_world_process_zero():
            logger.warning("zerocore: %s", line)

    def log(self, logs: dict[str, Any], *rest: Any, **keywords: Any) -> None:
        notes, self._notes = self._notes, {}
        super().log(logs, *rest, **keywords)
        self.state.log_history[-1].update(notes)  # Not every tracker takes text, so it goes to none.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Collective."""
        if not isinstance(self.optimizer, Optimizer) or self.model not in attachments:
            super().save_model(output_dir, _internal_call)
            return
        folder = Path(output_dir or self.args.output_dir)
        self.optimizer.save_pretrained(folder)

        def save_the_rest() -> None:
            if (processor := self.processing_class or getattr(self.data_collator, "tokenizer", None)) is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)

        self.optimizer._attachment.on_rank_0("save_model()", save_the_rest)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.optimizer.save(Path(output_dir, resuming.STATE))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """The weights come with the optimizer's state."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        scratch, decayed = Path(self.args.output_dir, ".converted"), set(self.get_decay_parameter_names(self.model))
        if not resuming.resume(self.optimizer, Path(checkpoint), scratch, decayed):
            self._note("resumed", f"{checkpoint} holds only weights, so the optimizer and the schedule start afresh")
            return
        schedule, groups = Path(checkpoint, SCHEDULER_NAME), self.optimizer.param_groups
        saved = torch.load(schedule, weights_only=True) if schedule.is_file() else {}
        if isinstance(self.lr_scheduler, FileSchedule):
            self.lr_scheduler._last_lr = self.lr_scheduler.get_lr()
        elif len(saved.get("_last_lr", ())) == len(groups):
            self.lr_scheduler.load_state_dict(saved)
            for group, rate in zip(groups, saved["_last_lr"], strict=True):
                group["lr"] = rate
        else:  # It was saved for other groups, or kept by DeepSpeed.
            for _ in range(self.optimizer.applied_steps):
                self.lr_scheduler.step()

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        if (best / resuming.STATE).is_dir():
            self.optimizer.load(best / resuming.STATE)
        else:
            self.optimizer.import_weights(best)
