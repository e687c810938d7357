"""LoRA under Hugging Face's Trainer. `examples/run trainer --help` explains the flags."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import zerocore as zc
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from corpus import sequences
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, TrainerControl, TrainingArguments
from zerocore.hf import Trainer


class StopAtFirstCheckpoint(TrainerCallback):
    def on_save(self, args: TrainingArguments, state: object, control: TrainerControl, **_: object) -> None:
        control.should_training_stop = True


def main() -> None:
    parser = argparse.ArgumentParser("examples/run trainer", add_help=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--config", type=Path, default=Path(__file__).with_name("ds_config.json"))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    flags = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    ranks = PartialState(cpu=not on_gpu)
    out = flags.out or Path(broadcast_object_list([tempfile.mkdtemp("-zerocore") if ranks.is_main_process else ""])[0])
    args = TrainingArguments(
        str(out),
        use_cpu=not on_gpu,
        bf16=on_gpu,
        max_steps=flags.steps,
        save_steps=max(flags.steps // 2, 1),
        logging_steps=5,
        per_device_train_batch_size=2,
        learning_rate=2e-3,
        warmup_steps=2,
        report_to=[],
        dataloader_pin_memory=on_gpu,
    )
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    data = [{"input_ids": row, "labels": row} for row in sequences(flags.data, tokenizer)]

    for resuming in (False, True):
        torch.manual_seed(0)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(flags.model), LoraConfig(task_type="CAUSAL_LM"))
        callbacks = [] if resuming else [StopAtFirstCheckpoint()]
        trainer = Trainer(model=model, args=args, train_dataset=data, callbacks=callbacks, zerocore=flags.config)
        trainer.train(resume_from_checkpoint=resuming and str(out / f"checkpoint-{args.save_steps}"))
    trainer.save_model(str(out / "adapter"))

    if ranks.is_main_process:
        base = AutoModelForCausalLM.from_pretrained(flags.model)
        PeftModel.from_pretrained(base, out / "adapter").merge_and_unload().save_pretrained(out / "model")
        tokenizer.save_pretrained(out / "model")
        print(f"The adapter is in {out / 'adapter'}, and the merged model in {out / 'model'}")
    ranks.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except (zc.Error, OSError) as error:
        sys.exit(f"error: {error}")
