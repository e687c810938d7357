"""Hugging Face's Trainer on zerocore."""

import transformers

from ..pretrained import require_recent_transformers
from .trainer import TrainerMixin

require_recent_transformers()


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers.Trainer, with the keywords of `TrainerMixin`."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """transformers.Seq2SeqTrainer, with the keywords of `TrainerMixin`."""


__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin"]
