"""zerocore.hf against the stock Trainer with DistributedDataParallel, on two ranks."""

import importlib
import os
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import peft
import tiny
import torch
import torch.distributed as dist
import transformers
import trl
import zerocore as zc
import zerocore.hf
from support import Case, optimizer

USUAL = {
    "use_cpu": True,
    "report_to": [],
    "disable_tqdm": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "num_train_epochs": 1,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-5,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "warmup_steps": 1,
    "dataloader_pin_memory": False,
}


def at_stage(stage: int) -> dict[str, Any]:
    return {"zero_optimization": {"stage": stage}, "train_batch_size": "auto", "gradient_clipping": "auto"}


class TrainerCase(Case):
    def make(
        self, kind: str, file: Any = "stock", *, model: Any = None, trainer: dict[str, Any] | None = None, **given: Any
    ) -> Any:
        """28 samples make three whole steps and a short one."""
        args = transformers.TrainingArguments(**USUAL | {"output_dir": self.folder / "run"} | given)
        keywords = {"model": model or tiny.model(kind), "args": args, "train_dataset": tiny.samples(kind, 28)} | (
            trainer or {}
        )
        return self.quiet(
            transformers.Trainer(**keywords) if file == "stock" else zc.hf.Trainer(**keywords, zerocore=file)
        )

    def quiet(self, trainer: Any) -> Any:
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def logged(self, trainer: Any, key: str) -> list[Any]:
        return [entry[key] for entry in trainer.state.log_history if key in entry]

    def assert_alike(self, ours: Any, stock: Any, tolerance: float = 1e-5) -> None:
        for key in ("loss", "grad_norm", "learning_rate", "eval_loss"):
            torch.testing.assert_close(self.logged(ours, key), self.logged(stock, key), atol=tolerance, rtol=tolerance)
        self.assertTrue(self.logged(ours, "grad_norm"))
        self.assert_masters(ours.optimizer, stock.model, tolerance)


class AgainstTheStockTrainer(TrainerCase):
    def test_one_word_gives_the_hidden_matrices_to_muon(self) -> None:
        for rule in ("muon", "normuon"):
            ours = self.make("llama", None, trainer={"zerocore_options": {"rule": rule}}, learning_rate=0.01)
            before = ours.evaluate(ours.train_dataset)["eval_loss"]
            ours.train()
            self.assertLess(ours.evaluate(ours.train_dataset)["eval_loss"], before)
            rules = ours.optimizer.rules
            self.assertEqual(rules, {name: rule if name.endswith("_proj.weight") else "adamw" for name in rules})

    def test_architectures_at_every_stage(self) -> None:
        for kind, stages in {
            "llama": (None, 0, 1, 3),
            "bert": (3,),
            "t5": (3,),
            "vit": (3,),
            "whisper": (3,),
            "mixtral": (2, 3),
        }.items():
            evaluation = {"eval_strategy": "steps", "eval_steps": 2, "trainer": {"eval_dataset": tiny.samples(kind, 5)}}
            (stock := self.make(kind, **evaluation)).train()
            for stage in stages:
                with self.subTest(kind=kind, stage=stage):
                    ours = self.make(
                        kind,
                        stage if stage is None else at_stage(stage),
                        activation_checkpointing=stage == 3,
                        **evaluation,
                    )
                    ours.train()
                    self.assert_alike(ours, stock)

    def test_resuming_its_own_and_the_stock_trainers_checkpoints(self) -> None:
        saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 3}
        for kind, writer in (("vit", "stock"), ("mixtral", "stock"), ("llama", at_stage(2))):
            (whole := self.make(kind, writer, output_dir=self.folder / kind, **saving)).train()
            dist.barrier()
            self.assertEqual(
                sorted(path.name for path in (self.folder / kind).iterdir()), [f"checkpoint-{n}" for n in (2, 3, 4)]
            )
            resumed = self.make(kind, at_stage(3), model=tiny.model(kind, seed=5))
            resumed.train(resume_from_checkpoint=str(self.folder / kind / "checkpoint-2"))
            self.assert_alike(resumed, whole)

    def test_resuming_deepspeeds_checkpoint(self) -> None:
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Gloo will do, and needs no compiling
        file = at_stage(2) | {
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "eps": 1e-5, "weight_decay": 0, "torch_adam": True}}
        }
        stock = self.make(
            "llama", save_strategy="steps", save_steps=1, warmup_steps=0, lr_scheduler_type="constant", weight_decay=0
        )
        batches = []
        stock.model.register_forward_pre_hook(lambda _, __, inputs: batches.append(inputs), with_kwargs=True)
        stock.train()
        # DeepSpeed takes the first two steps. The Trainer keeps its files beside DeepSpeed's, and no optimizer.pt.
        sizes = {"train_batch_size": 8, "gradient_accumulation_steps": 2, "gradient_clipping": 0.5}
        engine = deepspeed.initialize(model=tiny.model("llama"), config=file | sizes)[0]
        for inputs in batches[:4]:
            engine.backward(engine(**inputs).loss * 4)
            engine.step()
        engine.save_checkpoint(folder := self.folder / "run/checkpoint-2")
        for name in ("optimizer.pt", "model.safetensors") if self.rank == 0 else ():
            (folder / name).unlink()
        dist.barrier()
        for source in (
            folder,
            folder.with_name("checkpoint-3"),
        ):  # The stock Trainer's has two groups, and the file one.
            ours = self.make(
                "llama",
                file,
                model=tiny.model("llama", seed=5),
                warmup_steps=0,
                lr_scheduler_type="constant",
                weight_decay=0,
                output_dir=self.folder / "ours",
            )
            ours.train(resume_from_checkpoint=str(source))
            self.assert_alike(ours, stock)

    def test_the_best_model_is_loaded_at_the_end_and_saved(self) -> None:
        for only_model in (False, True):
            settings = {
                "eval_strategy": "steps",
                "save_strategy": "steps",
                "eval_steps": 1,
                "save_steps": 1,
                "save_total_limit": 1,
                "load_best_model_at_end": True,
                "metric_for_best_model": "step",
                "greater_is_better": False,
                "save_only_model": only_model,
            }
            trainers = []
            for name, file in (("stock", "stock"), ("ours", at_stage(3))):
                distances = iter([3, 0, 1, 2])
                scoring = {
                    "eval_dataset": tiny.samples("llama", 4),
                    "compute_metrics": lambda _, distances=distances: {"step": next(distances)},
                }
                trainers.append(
                    self.make(
                        "llama", file, output_dir=self.folder / f"{name} {only_model}", trainer=scoring, **settings
                    )
                )
                trainers[-1].train()
            self.assertEqual(Path(trainers[1].state.best_model_checkpoint).name, "checkpoint-2")
            trainers[1].save_model(self.folder / "best")
            saved = transformers.AutoModelForCausalLM.from_pretrained(self.folder / "best")
            torch.testing.assert_close(saved.state_dict(), trainers[0].model.state_dict(), atol=1e-5, rtol=0)

    def test_lora_resumes_from_either_trainer(self) -> None:
        def model() -> Any:
            return peft.get_peft_model(tiny.model("llama"), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))

        (stock := self.make("llama", model=model(), save_strategy="steps", save_steps=2)).train()
        for step in (2, 3):  # The second was saved by the first of these.
            dist.barrier()
            ours = self.make(
                "llama",
                at_stage(3),
                model=model(),
                save_strategy="steps",
                save_steps=1,
                output_dir=self.folder / "ours",
            )
            ours.add_callback(SavesEachStep())
            ours.train(
                resume_from_checkpoint=str(self.folder / ("run" if step == 2 else "ours") / f"checkpoint-{step}")
            )
            self.assert_alike(ours, stock)

    def test_a_seq2seq_trainer_generates(self) -> None:
        args = transformers.Seq2SeqTrainingArguments(
            self.folder, **USUAL, predict_with_generate=True, generation_max_length=6
        )
        keywords = {"args": args, "train_dataset": tiny.samples("t5", 8)}
        pair = [
            transformers.Seq2SeqTrainer(tiny.model("t5"), **keywords),
            zc.hf.Seq2SeqTrainer(tiny.model("t5"), **keywords, zerocore=at_stage(3)),
        ]
        for trainer in pair:
            self.quiet(trainer).train()
        self.assertEqual(*(trainer.predict(tiny.samples("t5", 5)).predictions.tolist() for trainer in pair))
        self.assert_alike(*reversed(pair))

    def test_trls_trainers_take_the_mixin(self) -> None:
        texts = [
            " ".join(map(str, sample["input_ids"][: 3 + n % 5].tolist())) + " "
            for n, sample in enumerate(tiny.samples("llama", 18))
        ]
        for base, config, data, more in (
            (trl.SFTTrainer, trl.SFTConfig, {"text": texts[:16]}, dict),
            (
                trl.DPOTrainer,
                trl.DPOConfig,
                {"prompt": texts[:16], "chosen": texts[1:17], "rejected": texts[2:]},
                lambda: {"ref_model": tiny.model("llama")},
            ),
        ):
            pair = []
            for kind, file in ((type("Ours", (zc.hf.TrainerMixin, base), {}), {"zerocore": at_stage(3)}), (base, {})):
                args = config(self.folder, **USUAL, bf16=False)
                pair.append(
                    kind(
                        tiny.model("llama"),
                        args=args,
                        train_dataset=datasets.Dataset.from_dict(data),
                        processing_class=tiny.tokenizer(),
                        **more(),
                        **file,
                    )
                )
                self.quiet(pair[-1]).train()
            self.assert_alike(*pair)

    def test_given_optimizers_and_a_files_own(self) -> None:
        pair = []
        for file in (None, "stock"):
            sgd = torch.optim.SGD((model := tiny.model("llama")).parameters(), 0.1, momentum=0.9)
            pair.append(
                self.make(
                    "llama",
                    file,
                    model=model,
                    trainer={"optimizers": (sgd, torch.optim.lr_scheduler.StepLR(sgd, 1, 0.5))},
                )
            )
            pair[-1].train()
        self.assert_alike(*pair)

        file = at_stage(2) | {
            "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
            "scheduler": {
                "type": "WarmupLR",
                "params": {"warmup_max_lr": "auto", "warmup_num_steps": 2, "warmup_type": "linear"},
            },
        }
        adamw = torch.optim.AdamW((model := tiny.model("llama")).parameters(), 1e-3, eps=1e-5, weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.LambdaLR(adamw, lambda step: [0, 0, 0.5, 1, 1][step])
        pair = [self.make("llama", file), self.make("llama", model=model, trainer={"optimizers": (adamw, schedule)})]
        for trainer in pair:
            trainer.train()
        self.assert_alike(*pair)


class SavesEachStep(transformers.TrainerCallback):
    """A resumed run otherwise keeps the checkpoint's save_steps."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = True


class Refusals(TrainerCase):
    def test_arguments_by_name(self) -> None:
        for name, value, file in (
            ("optim", "adafactor", None),
            ("auto_find_batch_size", True, None),
            ("bf16_full_eval", True, None),
            ("gradient_accumulation_steps", 2, {"gradient_accumulation_steps": 4}),
            ("learning_rate", 0.1, {"optimizer": {"type": "AdamW", "params": {"lr": 0.2}}}),
        ):
            with self.refused(f"training argument {name} "):
                self.make("llama", file, **{name: value})

    def test_an_old_transformers(self) -> None:
        with mock.patch("transformers.__version__", "5.5.0"), self.assertRaisesRegex(ImportError, "5.6 or later"):
            importlib.reload(zc.hf)

    def test_the_stock_trainer_with_this_optimizer(self) -> None:
        opt = optimizer(model := tiny.model("llama"))
        with self.refused("use zerocore.hf.Trainer"):
            self.make("llama", model=model, trainer={"optimizers": (opt, None)}).train()
