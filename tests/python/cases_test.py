"""The five failures that users of other systems reported, on the architectures that they reported them on."""

import logging
import math
from typing import Any

import peft
import tiny
import torch
import torch.distributed as dist
import zerocore as zc
from support import Reference, optimizer
from trainer_test import TrainerCase, at_stage


def vision_batch(step: int, rank: int, with_image: bool) -> dict[str, torch.Tensor]:
    draw = torch.Generator().manual_seed(10 * step + rank)
    tokens = torch.randint(3, 60, (1, 10), generator=draw)
    if not with_image:
        return {"input_ids": tokens, "labels": tokens}
    tokens[0, 1], tokens[0, 2:6] = tiny.IMAGE_START, tiny.IMAGE
    image = {"pixel_values": torch.randn(4, 24, generator=draw), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    return {"input_ids": tokens, "labels": tokens, "mm_token_type_ids": (tokens == tiny.IMAGE).int()} | image


def spoil(parameter: torch.Tensor, value: float, passes: Any) -> None:
    """Adds a value to a gradient in these backward passes, which count from 0."""
    count = iter(range(10**6))
    parameter.register_hook(lambda gradient: gradient + value if next(count) in passes else gradient)


class Cases(TrainerCase):
    def test_a_and_b_qwen2_vl_gets_text_then_images_then_an_overflow(self) -> None:
        reference = Reference(model := tiny.model("qwen2_vl"), lr=1e-3, eps=1e-5)
        opt = optimizer(model, 3, lr=1e-3, eps=1e-5, max_grad_norm=0.5)
        tower = [name for name, _ in model.named_parameters() if ".visual." in name]
        spoil(model.lm_head.weight, math.inf, [10] * self.rank)  # pass 2 of step 3, on rank 1
        for step, ranks_with_images in enumerate([(), (0,), (0, 1), (1,), (1,)]):
            before = {name: opt.read(name) for name, _ in model.named_parameters()}
            for part in range(3 * step, 3 * step + 3):
                loss = model(**vision_batch(part, self.rank, self.rank in ranks_with_images)).loss
                dist.all_reduce(loss.detach().clone())
                loss.backward()
                dist.all_reduce(torch.ones(1))
                if step != 3:
                    reference.backward(
                        lambda plain, rank, part=part, ranks=ranks_with_images: plain(
                            **vision_batch(part, rank, rank in ranks)
                        ).loss
                    )
            result = opt.step()
            unchanged = [name for name in before if torch.equal(before[name], opt.read(name))]
            if step == 3:
                self.assertEqual(
                    [result.outcome, result.non_finite, unchanged], ["overflowed", ["lm_head.weight"], list(before)]
                )
                continue
            self.assertEqual([result.without_gradient, unchanged], [tower, tower] if step == 0 else [[], []])
            self.assertAlmostEqual(
                result.grad_norm / torch.nn.utils.clip_grad_norm_(reference.model.parameters(), 0.5).item(),
                1,
                delta=1e-5,
            )
            reference.step()
        self.assert_masters(opt, reference.model)

    def test_c_gemma_2_in_bf16_skips_a_batch_with_a_nan(self) -> None:
        trainer = self.make("gemma2", at_stage(2), bf16=True)
        spoil(trainer.model.model.layers[1].mlp.up_proj.weight, math.nan, [2] * self.rank)
        with self.assertLogs("transformers.trainer", logging.WARNING) as printed:
            logging.getLogger("transformers.trainer").warning("")  # Only rank 0 has more.
            trainer.train()
        line = "step 2 was skipped: non-finite gradients in 'model.layers.1.mlp.up_proj.weight'"
        self.assertEqual(self.logged(trainer, "skipped"), [line])
        self.assertEqual(sum(line in entry for entry in printed.output), 1 - self.rank)
        self.assertEqual([math.isfinite(norm) for norm in self.logged(trainer, "grad_norm")], [True, False, True, True])
        torch.testing.assert_close(self.logged(trainer, "learning_rate"), [0.0, 1e-3, 1e-3, 2e-3 / 3])
        self.assertEqual([trainer.optimizer.applied_steps, trainer.model.dtype], [3, torch.bfloat16])

    def test_d_under_lora_only_the_head_gets_a_gradient(self) -> None:
        def model() -> Any:
            made = peft.get_peft_model(tiny.model("classifier"), peft.LoraConfig(r=2, task_type="SEQ_CLS"))
            made.base_model.model.model.norm.register_forward_hook(lambda _, __, result: result.detach())
            return made

        pair = [self.make("classifier", at_stage(2), model=model()), self.make("classifier", model=model())]
        for trainer in pair:
            trainer.train()
        self.assert_alike(*pair)
        adapters = [name for name, _ in pair[1].model.named_parameters() if "lora_" in name]
        (note,) = self.logged(pair[0], "without_gradient")
        self.assertEqual(note.split(": ")[1].split(", "), adapters)
        with self.refused(f"no rank gave a gradient to '{adapters[0]}'"):
            self.make(
                "classifier", None, model=model(), trainer={"zerocore_options": {"missing_gradient": "error"}}
            ).train()

    def test_e_f16_at_stage_3_recovers_from_an_overflow(self) -> None:
        trainer = self.make(
            "llama", at_stage(3) | {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}
        )
        spoil(trainer.model.model.layers[0].mlp.up_proj.weight, math.inf, [3] * self.rank)
        trainer.train()
        self.assertEqual([trainer.optimizer.applied_steps, trainer.optimizer.loss_scale], [3, 128])
        self.assertTrue(all(map(math.isfinite, self.logged(trainer, "loss"))))

    def test_e_endless_overflows_end_with_the_state_saved(self) -> None:
        file = at_stage(3) | {"fp16": {"enabled": True, "initial_scale_power": 2, "hysteresis": 1}}
        trainer = self.make("llama", file, num_train_epochs=10, warmup_steps=0)
        spoil(trainer.model.model.norm.weight, math.inf, range(2, 1000))
        with self.refused("'model.norm.weight'.* saved in checkpoint-12", zc.TrainingStalled) as stall:
            trainer.train()
        self.assertEqual(stall.exception.cause, "scale_at_floor")
        (resumed := self.make("llama", file, num_train_epochs=4)).train(resume_from_checkpoint=True)
        self.assertEqual(resumed.optimizer.applied_steps, 5)
