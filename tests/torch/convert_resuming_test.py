"""Runs of one process go on in zerocore, through the program torch_resume, as they do in PyTorch."""

import importlib.util
import unittest

import torch
import torch.distributed.checkpoint as dcp
from convert_runs import AFTER, BEFORE, Net, adamw, groups_of
from convert_support import RULES, TOLERANCE, Converting, names_of, train
from safetensors.torch import save_model
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict


class FromTorchOptim(Converting):
    def test_each_rule_continues_in_zerocore_and_then_in_pytorch(self) -> None:
        for (rule, make), ranks in zip(RULES.items(), [2, 1, 3, 2], strict=True):
            with self.subTest(rule):
                optimizer = make(groups_of(model := Net(), named=True))
                train(model, optimizer, [-2], idle=["up.bias"])
                train(model, optimizer, [-1], idle=["up.bias", "down.weight"])
                source = self.saved({"epoch": 1, "net": model.state_dict(), "opt": optimizer.state_dict()})
                converted = self.convert(source)
                self.assertIn(f"Resume it with zc::{rule}\n", self.report)
                resumed = self.assert_continues(converted, model, optimizer, rule=rule, ranks=ranks)

                path = self.convert(resumed["saved"], self.names_flag(names_of(model, optimizer)))
                back, other = torch.load(path, weights_only=True, mmap=ranks == 2), Net()
                other.running_mean.zero_()
                other.load_state_dict(back["model"])
                (again := make(groups_of(other))).load_state_dict(back["optimizer"])
                train(model, optimizer, range(7, 10))
                train(other, again, range(7, 10))
                torch.testing.assert_close(other.state_dict(), model.state_dict(), **TOLERANCE)

    def test_positions_are_not_guessed(self) -> None:
        source = self.saved_run(model := Net(), optimizer := adamw(groups_of(model)))
        self.assert_refused("could belong to any of .*--in-order.*--names", source)
        self.assert_refused("not in the model's order.*--names", source, "--in-order")
        names = names_of(model, optimizer)
        self.assert_refused("another order", source, self.names_flag({"groups": [g[::-1] for g in names["groups"]]}))
        self.assert_refused("groups have", source, self.names_flag({"groups": names["groups"][:1]}))
        self.assert_refused("must be like", source, self.names_flag({"groups": names["groups"][0]}))
        self.assert_continues(self.convert(source, self.names_flag(names)), model, optimizer)

    def test_the_models_order_settles_positions(self) -> None:
        for groups in (lambda model: groups_of(model, order=1), nn.Module.parameters):
            source = self.saved_run(model := Net(), optimizer := adamw(groups(model)))
            self.assert_continues(self.convert(source, "--in-order"), model, optimizer)

    def test_a_frozen_twin_is_ambiguous_even_in_order(self) -> None:
        (model := Net()).up.requires_grad_(False)
        source = self.saved_run(model, adamw(groups_of(model, order=1)))
        self.assert_refused("could be 'up.bias' or 'down.bias'", source, "--in-order")

    def test_distinct_shapes_need_no_names_in_any_memory_layout(self) -> None:
        model = nn.Sequential(nn.Conv2d(3, 4, 2, bias=False), nn.Linear(300, 301))
        model.to(memory_format=torch.channels_last)
        model[1].weight = nn.Parameter(torch.randn(300, 301).t() / 8)
        model.scalar, model.empty = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.zeros(0, 4))
        source = self.saved_run(model, optimizer := adamw(list(model.parameters())[::-1]))
        self.assert_continues(self.convert(source), model, optimizer)

    def test_sgd_with_no_state_converts(self) -> None:
        source = self.saved_run(model := Net(), optimizer := torch.optim.SGD(model.parameters(), lr=0.01))
        self.assert_continues(self.convert(source), model, optimizer, rule="Sgd")

    def test_a_wrapped_model_among_several(self) -> None:
        wrapper = nn.ModuleDict({"module": (model := Net())})
        optimizer = adamw(groups_of(wrapper, named=True))
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])
        train(model, optimizer, BEFORE)
        tree = {"student": wrapper.state_dict(), "teacher": Net().state_dict(), "scheduler": scheduler.state_dict()}
        source = self.saved(tree | {"optimizers": [optimizer.state_dict(), adamw(Net().parameters()).state_dict()]})
        self.assert_refused("several optimizers.*--optimizer-key", source)
        self.assert_refused("several models.*--model-key", source, "--optimizer-key=optimizers/0")
        flags = ["--optimizer-key=optimizers/0", "--model-key=student", "--strip-prefix=module."]
        self.assert_continues(self.convert(source, *flags), model, optimizer)

    def test_weights_in_safetensors(self) -> None:
        train(model := Net(), optimizer := adamw(groups_of(model, order=1)), BEFORE)
        save_model(model, weights := self.folder / "weights.safetensors")
        source = self.saved(optimizer.state_dict())
        self.assert_refused("--weights", source)
        self.assert_refused("not saved in the model's order", source, "--weights", weights, "--in-order")
        names = self.names_flag(names_of(model, optimizer))
        self.assert_continues(self.convert(source, "--weights", weights, names), model, optimizer)

    @unittest.skipUnless(importlib.util.find_spec("accelerate"), "transformers' Trainer is not installed")
    def test_a_folder_of_hugging_faces_trainer(self) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

        config = GPT2Config(vocab_size=11, n_positions=8, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
        settings = {"max_steps": 2, "weight_decay": 0.1, "learning_rate": 0.01, "lr_scheduler_type": "constant"}
        arguments = TrainingArguments(self.folder, use_cpu=True, report_to="none", disable_tqdm=True, **settings)
        data = [dict.fromkeys(["input_ids", "labels"], torch.arange(8))] * 16
        trainer = Trainer(model := GPT2LMHeadModel(config), arguments, train_dataset=data)
        trainer.train()
        source, optimizer = self.folder / "checkpoint-2", trainer.optimizer.optimizer
        self.assert_refused("--names", source)
        names = self.names_flag(names_of(model, optimizer))
        (source / "model.safetensors").rename(whole := self.folder / "whole.safetensors")
        model.save_pretrained(source, max_shard_size="2KB")
        converted = [self.convert(source, names), self.convert(source, names, "--weights", whole)]
        self.assertRegex(self.report, "Left out: .*'scheduler.pt'")
        self.assert_holds(converted[0], model, optimizer)
        resumed = self.resume(converted[0], model, optimizer)
        self.assertEqual(self.assert_continues(converted[1], model, optimizer)["weights"], resumed["weights"])

    def test_a_flattened_state_gets_its_groups_from_the_names(self) -> None:
        train(model := Net(), optimizer := adamw(groups_of(model)), BEFORE)
        weights, state = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))
        dcp.save(weights | {"optimizer": state}, checkpoint_id=(source := next(self.paths)), no_dist=True)
        self.assert_refused("flattened.*--names", source)
        self.assert_continues(self.convert(source, self.names_flag(names_of(model, optimizer))), model, optimizer)

    def test_a_grad_scaler_goes_both_ways(self) -> None:
        optimizer = adamw(groups_of(model := Net(), named=True))
        scaler = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=3)

        def scaled_steps(steps: range) -> None:
            for step in steps:
                scaler.scale(model(step)).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()

        scaled_steps(range(4))
        source = self.saved({"model": model.state_dict(), "optim": optimizer.state_dict(), "amp": scaler.state_dict()})
        resumed = self.resume(self.convert(source), model, optimizer, interval=3)
        scaled_steps(AFTER)
        self.assert_weights(resumed, model.named_parameters())
        back = torch.load(self.convert(resumed["saved"], self.names_flag(names_of(model, optimizer))))
        self.assertEqual(back["scaler"], scaler.state_dict() | {"growth_interval": 2000})
