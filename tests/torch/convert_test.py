"""Converts what PyTorch, DeepSpeed and transformers write, and resumes it: convert_test.py TORCH_RESUME [FLAG...]."""

import contextlib
import importlib.util
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Callable, Iterable
from pathlib import Path
from unittest import mock

import convert_runs as runs
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from convert_runs import AFTER, BEFORE, Net, adamw, gradient, groups_of
from safetensors.torch import save_model
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
    from convert import cli, tensors

Optimizer = torch.optim.Optimizer
TOLERANCE = {"rtol": 0, "atol": 1e-6}


class Lion(Optimizer):
    """PyTorch has none. This one saves what the lion-pytorch package does."""

    def __init__(self, groups: list[dict]) -> None:
        super().__init__(groups, {"lr": 0.003, "betas": (0.85, 0.97), "weight_decay": 0})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for value in (value for value in group["params"] if value.grad is not None):
                mean = self.state[value].setdefault("exp_avg", torch.zeros_like(value))
                value *= 1 - group["lr"] * group["weight_decay"]
                value -= group["lr"] * value.grad.lerp(mean, group["betas"][0]).sign()
                mean.lerp_(value.grad, 1 - group["betas"][1])


RULES: dict[str, Callable[[list[dict]], Optimizer]] = {
    "AdamW": adamw,
    "Adam": lambda groups: torch.optim.Adam(groups, lr=torch.tensor(0.01), fused=True),
    "Sgd": lambda groups: torch.optim.SGD(groups, lr=0.01, momentum=0.9, dampening=0.2),
    "Lion": Lion,
}


class LeavesMarker:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __reduce__(self) -> tuple:
        return os.mkdir, (str(self.path),)


def gradients(model: nn.Module, step: int, idle: Iterable[str] = ()) -> dict[str, torch.Tensor]:
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad and name not in idle}
    return {name: gradient(name, value.shape, step) for name, value in trained.items()}


def train(model: nn.Module, optimizer: Optimizer, steps: Iterable[int], idle: Iterable[str] = ()) -> None:
    for step in steps:
        for name, values in gradients(model, step, idle).items():
            model.get_parameter(name).grad = torch.empty_like(model.get_parameter(name)).copy_(values)
        optimizer.step()
        optimizer.zero_grad()


def names_of(model: nn.Module, optimizer: Optimizer) -> dict:
    first = {value: name for name, value in model.named_parameters()}
    return {
        "groups": [[first[value] for value in group["params"]] for group in optimizer.param_groups],
        "tied": {n: first[value] for n, value in model.named_parameters(remove_duplicate=False) if n != first[value]},
        "buffers": [name for name, _ in model.named_buffers()],
    }


class Converting(unittest.TestCase):
    program: str

    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory(" a")))
        self.enterContext(mock.patch.object(tensors, "BLOCK_ELEMENTS", 1 << 16))
        self.paths = (self.folder / str(number) for number in range(1000))

    def saved(self, tree: object) -> Path:
        torch.save(tree, path := next(self.paths))
        return path

    def saved_run(self, model: nn.Module, optimizer: Optimizer, **others: object) -> Path:
        train(model, optimizer, BEFORE)
        return self.saved({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **others})

    def names_flag(self, names: object) -> str:
        (path := next(self.paths)).write_text(json.dumps(names))
        return f"--names={path}"

    def call(self, *arguments: object) -> tuple[int, str]:
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
            status = cli.main(list(map(str, arguments)))
        self.report = out.getvalue()
        return status, errors.getvalue()

    def convert(self, source: Path, *flags: object) -> Path:
        self.assertEqual(self.call(source, destination := next(self.paths), *flags), (0, ""))
        return destination

    def assert_refused(self, words: str, source: Path, *flags: object) -> None:
        before = set(self.folder.iterdir())
        status, errors = self.call(source, next(self.paths), *flags)
        self.assertEqual(status, 1)
        self.assertRegex(errors, rf"\Aerror: .*{words}.*\n\Z")
        self.assertEqual(set(self.folder.iterdir()), before)

    def resume(self, checkpoint: Path, model: nn.Module, optimizer: Optimizer, **changes: object) -> dict:
        """Takes the steps AFTER in zerocore. The model and the optimizer only give the manifest."""
        names = names_of(model, optimizer)
        parameters = [
            {
                "name": name,
                "shape": value.shape,
                "group": next((index for index, group in enumerate(names["groups"]) if name in group), 0),
                "trainable": value.requires_grad,
                "aliases": [alias for alias, first in names["tied"].items() if first == name],
            }
            for name, value in model.named_parameters()
        ]
        task = {"rule": "AdamW", "ranks": 2, "interval": runs.WINDOW, "groups": len(names["groups"])}
        task |= {"parameters": parameters, "load": str(checkpoint), "save": str(next(self.paths))}
        task |= {"steps": [gradients(model, step) for step in AFTER], **changes}
        text = json.dumps(task, default=lambda tensor: tensor.flatten().tolist())
        done = subprocess.run([self.program], input=text, capture_output=True, text=True, timeout=120)
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        return json.loads(done.stdout) | {"saved": Path(task["save"])}

    def assert_weights(self, resumed: dict, expected: Iterable[tuple[str, torch.Tensor]]) -> None:
        found = {name: torch.tensor(values) for name, values in resumed["weights"].items()}
        torch.testing.assert_close(found, {name: value.flatten() for name, value in expected}, **TOLERANCE)

    def assert_continues(self, checkpoint: Path, model: nn.Module, optimizer: Optimizer, **changes: object) -> dict:
        resumed = self.resume(checkpoint, model, optimizer, **changes)
        train(model, optimizer, AFTER)
        self.assert_weights(resumed, model.named_parameters())
        return resumed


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


class FromTwoRanks(Converting):
    @classmethod
    def setUpClass(cls) -> None:
        cls.written = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        log = cls.enterClassContext((cls.written / "log").open("w"))
        command = [sys.executable, runs.__file__, cls.written]
        ranks = [subprocess.Popen([*command, rank], stdout=log, stderr=log) for rank in "01"]
        try:
            assert [rank.wait(300) for rank in ranks] == [0, 0], (cls.written / "log").read_text()
        finally:
            for rank in ranks:
                rank.kill()
        cls.results = torch.load(cls.written / "results-0.pt")

    def assert_run_continues(self, name: str) -> None:
        resumed = self.resume(self.convert(self.written / name), model := Net(), adamw(groups_of(model)))
        self.assert_weights(resumed, self.results[name]["weights"].items())
        if scale := self.results[name].get("scale"):
            self.assertEqual(resumed["scale"], scale)

    def test_fsdp2_continues(self) -> None:
        self.assert_run_continues("fsdp2")

    def test_a_distributed_checkpoint_that_lacks_a_file_or_asks_for_code(self) -> None:
        source = shutil.copytree(self.written / "fsdp2", next(self.paths))
        (source / "__1_0.distcp").unlink()
        self.assert_refused("__1_0.distcp", source)
        (source / ".metadata").write_bytes(pickle.dumps(LeavesMarker(self.folder / "marker")))
        self.assert_refused("asks for 'posix.mkdir'", source)

    @unittest.skipUnless(runs.HAS_DEEPSPEED, "DeepSpeed is not installed")
    def test_deepspeed_continues(self) -> None:
        for name in runs.ZERO_RUNS:
            with self.subTest(name):
                self.assert_run_continues(name)

    @unittest.skipUnless(runs.HAS_DEEPSPEED, "DeepSpeed is not installed")
    def test_a_deepspeed_folder_that_is_incomplete_or_asks_for_code(self) -> None:
        tag = shutil.copytree(self.written / "stage 2/global_step3", next(self.paths))
        self.convert(tag)
        self.assert_refused("--in-order does not apply", tag, "--in-order")
        (second := tag / "zero_pp_rank_1_mp_rank_00_optim_states.pt").unlink()
        self.assert_refused("files of 1 ranks, but 2 partitions", tag)
        torch.save(LeavesMarker(self.folder / "marker"), second)
        self.assert_refused("asks for 'posix.mkdir'", tag)
        (tag / "mp_rank_01_model_states.pt").touch()
        self.assert_refused("tensor, pipeline or expert parallelism", tag)


class Refusals(Converting):
    def setUp(self) -> None:
        super().setUp()
        self.source = self.saved_run(model := Net(), optimizer := adamw(groups_of(model, named=True)))
        self.names = names_of(model, optimizer)

    def test_what_would_change_the_results_is_named(self) -> None:
        optim = torch.optim
        for words, make in {
            "amsgrad=True": lambda values: optim.AdamW(values, amsgrad=True),
            "maximize=True": lambda values: optim.SGD(values, maximize=True),
            "may be RAdam": optim.RAdam,
            "lacks: 'momentum_decay'": optim.NAdam,
            "lacks: 'exp_inf'": optim.Adamax,
            "not AdamW, Adam, SGD or Lion": optim.RMSprop,
        }.items():
            with self.subTest(words):
                source = self.saved_run(model := Net(), make(model.named_parameters()))
                self.assert_refused(words, source, *["--rule=Adam"] * (make is optim.Adamax))
        self.assert_refused("is AdamW, not Adam", self.source, "--rule=Adam")
        self.assert_refused("float64", self.saved_run(model := Net().double(), adamw(model.named_parameters())))

    def test_an_unknown_setting_needs_a_word_from_the_user(self) -> None:
        source = self.saved_run(model := Net(), adamw([{"params": model.named_parameters(), "lr_scale": 2}]))
        self.assert_refused("'lr_scale'.*--ignore-setting", source)
        self.convert(source, "--ignore-setting=lr_scale")

    def test_pickled_code_is_named_and_not_run(self) -> None:
        source = self.saved(torch.load(self.source) | {"hook": LeavesMarker(self.folder / "marker")})
        self.assert_refused("asks for 'posix.mkdir'", source)
        self.assert_refused("asks for 'convert_runs.Net'", self.saved(Net()))

    def test_bad_input_gives_one_line(self) -> None:
        self.assert_refused("does not exist", self.folder / "nothing")
        self.assert_refused("has none of", self.folder)
        self.assert_refused("unrecognized arguments", self.source, "--fast")
        self.assert_refused("import_weights", self.saved(Net().state_dict()))
        self.assert_refused("unknown layout", self.saved({"model": Net().state_dict(), "o": {"param_groups": 1}}))
        os.truncate(self.source, 5000)
        self.assert_refused("is damaged", self.source)
        self.source.write_text("hello")
        self.assert_refused("not in the format", self.source)

    def test_nothing_is_replaced(self) -> None:
        before = self.source.read_bytes()
        self.assertEqual(self.call(self.source, self.source)[0], 1)
        self.assertEqual(self.source.read_bytes(), before)

    def test_the_way_back_needs_the_right_names(self) -> None:
        ours, groups = self.convert(self.source), self.names["groups"]
        self.assert_refused("--names", ours)
        self.assert_refused("in group", ours, self.names_flag({"groups": groups[::-1]}))
        self.assert_refused("in group", ours, self.names_flag({"groups": [groups[0], groups[1][1:]]}))
        self.assert_refused("lacks 'x'", ours, self.names_flag({"groups": [groups[0], ["x"]]}))

    def test_the_way_back_names_an_average_and_refuses_several_rules(self) -> None:
        ours, names = self.convert(self.source), self.names_flag(self.names)

        def add_to_index(before: str, addition: str) -> None:
            rest = (index := ours / "zerocore.index.json").read_text()[31:].replace(before, addition + before, 1)
            index.write_text(f'{{"checksum":"{xxhash.xxh3_64_hexdigest(rest.encode())}",{rest}')

        add_to_index('"groups"', '"average":true,')
        self.convert(ours, names)
        self.assertIn("Left out: the moving average", self.report)
        add_to_index('"shape"', '"moments":["momentum_buffer"],')
        self.assert_refused("several update rules", ours, names)

    def test_a_damaged_checkpoint_leaves_no_result(self) -> None:
        ours, names = self.convert(self.source), self.names_flag(self.names)
        state = next(ours.glob("state-*"))
        data = bytearray(state.read_bytes())
        data[8 + int.from_bytes(data[:8], "little")] ^= 1
        state.write_bytes(data)
        self.assert_refused("a checksum is wrong", ours, names)
        (index := ours / "zerocore.index.json").write_text(index.read_text().replace("0.02", "0.03"))
        self.assert_refused("was edited", ours, names)


class AsAProgram(Converting):
    def test_help_needs_no_pytorch(self) -> None:
        output = subprocess.check_output([sys.executable, "-S", EXAMPLES / "convert", "--help"], text=True)
        self.assertIn("SOURCE DESTINATION", output)

    def peak_megabytes(self, *arguments: object) -> float:
        """A child's peak starts at its parent's size, so a small process comes in between."""
        report = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        report += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
        command = [sys.executable, "-c", report, EXAMPLES / "run", "convert", *arguments]
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        return int(subprocess.check_output(command, env=environment).split()[-1]) / 1024

    def test_memory_does_not_grow_with_the_model(self) -> None:
        tiny = self.saved_run(model := nn.Linear(2, 2), adamw(model.named_parameters()))
        limit = self.peak_megabytes(tiny, next(self.paths)) + 80

        model = nn.Linear(7001, 5003)  # one tensor of 134 MiB
        source = self.saved_run(model, optimizer := torch.optim.AdamW(model.named_parameters(), fused=True))
        expected = torch.load(source, mmap=True)
        dcp.save(expected, checkpoint_id=(distributed := next(self.paths)), no_dist=True)
        for path in source, distributed:
            self.assertLess(self.peak_megabytes(path, ours := next(self.paths)), limit)
        names = self.names_flag(names_of(model, optimizer))
        self.assertLess(self.peak_megabytes(ours, back := next(self.paths), names), limit)

        found = torch.load(back, mmap=True)
        torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=0)
        torch.testing.assert_close(found["optimizer"]["state"], expected["optimizer"]["state"], rtol=0, atol=0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ.update(HF_HUB_OFFLINE="1", DS_ACCELERATOR="cpu")
    Converting.program = sys.argv.pop(1)
    unittest.main(buffer=True)
