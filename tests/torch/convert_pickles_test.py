"""What training scripts save beside their state is left out and listed, and none of a file's code runs."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import os
import pathlib
import pickle
import random
import re
import sys
import types
import uuid
import zipfile
from unittest import mock

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from convert_runs import Net, adamw
from convert_support import Converting, LeavesMarker, peer


class Stage(enum.Enum):
    FIT = "fit"


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    stage: Stage
    sizes: tuple[int, ...]


class Trainer:
    class Nested:
        pass

    def __init__(self) -> None:
        self.nested, self.itself = self.Nested(), self

    def factor(self, step: int) -> float:
        return 1

    @classmethod
    def make(cls) -> "Trainer":
        return cls()


class Made:
    def __reduce__(self) -> tuple:
        return Trainer.make, (), {"x": 1}


class WithKeywords:
    def __getnewargs_ex__(self) -> tuple:
        return (), {"cls": 1, "self": 2}


class AttributeDict(dict):
    pass


class History(list):
    pass


class Tags(set):
    pass


class RunsCommand:
    def __init__(self, marker: pathlib.Path) -> None:
        self.marker = marker

    def __reduce__(self) -> tuple:
        return os.system, (f"touch '{self.marker}'",)


Score = collections.namedtuple("Score", "loss epoch")


def clutter() -> dict[str, object]:
    looped: dict = {"list": []}
    looped["self"], looped["list"] = looped, [looped]
    scheduler = torch.optim.lr_scheduler.CyclicLR(
        adamw(Net().parameters()), 0.1, 0.2, scale_fn=Trainer().factor, cycle_momentum=False
    )
    return {
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs"), device=torch.device("cpu")),
        "best": np.float64(0.5),
        "numpy": [np.arange(6).reshape(2, 3), np.array([None, "a"]), np.longdouble(1), np.complex64(1j), np.str_("")],
        "records": [np.zeros(2, "i4,f8"), np.zeros(1, "i4,f8")[0], np.datetime64("2020"), np.ma.array([1], mask=[1])],
        "rng": {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()},
        "generators": [np.random.default_rng(1), np.random.RandomState(1), random.Random(1)],
        "times": [datetime.datetime.now(datetime.UTC), datetime.date.today(), datetime.timedelta(1)],
        "numbers": [decimal.Decimal(1), fractions.Fraction(1, 3), 1j, 2**100, range(3), slice(2), uuid.UUID(int=1)],
        "config": Config(Stage.FIT, (1, 2)),
        "objects": [Trainer(), Made(), types.SimpleNamespace(a=1), re.compile("a"), ValueError("a")],
        "containers": [
            *(collections.defaultdict(list, a=[1]), collections.Counter("aab"), collections.deque([1, 2], 5)),
            *({1, Stage.FIT}, frozenset({1}), {Stage.FIT: 1, (Stage.FIT, 1): 2, np.int64(1): 3}, Score(0.5, 1)),
            *(AttributeDict(a=1), AttributeDict(), History([1]), History(range(2000)), Tags({1}), looped),
        ],
        "scheduler": scheduler.state_dict() | {"fn": Trainer().factor, "partial": functools.partial(max, 1)},
        "classes": [Trainer, Trainer.Nested, clutter, len, torch.optim.AdamW, type(None), ...],
        "torch": [torch.device("cuda", 1), torch.bfloat16, torch.Size([1]), torch.strided, torch.nn.Linear(1, 1)],
        "bytes": [b"", b"\xff\0", bytearray(b"a")],
        "tensors": [
            *(torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.float8_e4m3fn), torch.ones(2, dtype=torch.uint16)),
            *(torch.ones(2, dtype=torch.cfloat).conj(), torch.empty(2, device="meta")),
            torch.nn.Parameter(torch.ones(2, dtype=torch.float8_e5m2), requires_grad=False),
        ],
        "loss": torch.tensor(0.5),
    }


class Pickles(Converting):
    def setUp(self) -> None:
        super().setUp()
        self.tree = self.named_run()

    def in_each_protocol(self, tree: object) -> list[pathlib.Path]:
        paths = [next(self.paths) for _ in range(pickle.HIGHEST_PROTOCOL + 1)]
        for protocol, path in enumerate(paths):
            torch.save(tree, path, pickle_protocol=protocol)
        return paths

    def assert_converts(self, source: pathlib.Path, *flags: str) -> dict:
        self.assert_holds(ours := self.convert(source, *flags), self.model, self.optimizer)
        return peer.read_index(ours)

    def test_what_scripts_save_is_left_out_and_listed(self) -> None:
        others = clutter()
        for source in self.in_each_protocol(self.tree | others):
            self.assert_converts(source)
            listed = re.findall(r"'(\w+)[^']*'", re.search("Left out: (.*)", self.report)[1])
            self.assertEqual(listed, list(others))
            self.assertIn("'args <argparse.Namespace>'", self.report)

    def test_what_only_later_protocols_can_save_is_left_out_too(self) -> None:
        for protocol in range(2, pickle.HIGHEST_PROTOCOL + 1):
            tree = self.tree | {"objects": [io.BytesIO(b"a"), WithKeywords(), torch.Generator()]}
            torch.save(tree, source := next(self.paths), pickle_protocol=protocol)
            self.assert_converts(source)
            self.assertIn("Left out: 'objects'\n", self.report)

    def test_a_class_that_cannot_be_imported_is_not_looked_for(self) -> None:
        module = types.ModuleType("their_project")
        module.Config = type("Config", (), {"__module__": module.__name__})
        with mock.patch.dict(sys.modules, their_project=module):
            source = self.saved(self.tree | {"config": module.Config()})
        self.assert_converts(source)
        self.assertIn("Left out: 'config <their_project.Config>'\n", self.report)

    def test_a_class_that_dill_or_cloudpickle_saved_by_value_is_not_made(self) -> None:
        for maker in b"dill._dill\n_create_type", b"cloudpickle.cloudpickle\n_make_skeleton_class":
            instance = pickle.GLOBAL + maker + b"\n(VConfig\nt" + pickle.REDUCE + pickle.EMPTY_TUPLE + pickle.NEWOBJ
            with zipfile.ZipFile(self.saved(self.tree | {"config": ...})) as saved:
                with zipfile.ZipFile(source := next(self.paths), "w") as changed:
                    for name in saved.namelist():
                        changed.writestr(name, saved.read(name).replace(b"c__builtin__\nEllipsis\n", instance))
            self.assert_converts(source)
            self.assertIn("Left out: 'config <Config>'\n", self.report)

    def test_the_state_may_be_in_subclasses_of_dict_and_list(self) -> None:
        saved = self.tree["optimizer"]
        optimizer = AttributeDict(saved, state=collections.defaultdict(dict, saved["state"]))
        optimizer["param_groups"] = History(map(AttributeDict, saved["param_groups"]))
        tree = AttributeDict(model=AttributeDict(self.tree["model"]), optimizers=History([optimizer]))
        tree.note = "an attribute"
        for source in self.in_each_protocol(tree):
            self.assert_converts(source)
            self.assertNotIn("Left out", self.report)

    def test_a_checkpoint_in_lightnings_layout(self) -> None:
        tree = {
            "state_dict": self.tree["model"],
            "loops": {"fit_loop": {"state_dict": {}}},
            "callbacks": {"ModelCheckpoint{'monitor': 'val/loss'}": {"best_model_score": torch.tensor(0.5)}},
            "optimizer_states": [self.tree["optimizer"]],
            "hyper_parameters": AttributeDict(model=Config(Stage.FIT, ()), param_groups="by_decay"),
        }
        self.assert_converts(self.saved(tree))
        self.assertIn("Left out: 'loops', 'callbacks', 'hyper_parameters'\n", self.report)

    def test_random_states_and_scores_are_not_taken_for_a_model(self) -> None:
        others = {"rng": {"torch": torch.get_rng_state()}, "best": torch.tensor(0.5)}
        self.assert_converts(self.saved({"generator": self.tree["model"], "optim": self.tree["optimizer"], **others}))

    def test_a_distributed_checkpoint_may_hold_objects(self) -> None:
        tree = self.tree | {"args": argparse.Namespace(), "bits": torch.ones(2, dtype=torch.float8_e4m3fn)}
        dcp.save(tree, checkpoint_id=(source := next(self.paths)), no_dist=True)
        self.assert_converts(source)
        self.assertIn("'args <argparse.Namespace>'", self.report)

    def test_numpys_scalars_in_the_state_are_read(self) -> None:
        first, second = self.tree["optimizer"]["param_groups"]
        first |= {"lr": np.float64(0.1), "betas": (np.float32(0.75), np.float16(0.875)), "amsgrad": np.False_}
        second |= {"lr": np.where(True, 0.3, 0), "weight_decay": np.int64(2), "eps": np.array(0.25, ">f8")}
        second["param_names"] = list(np.array(second["param_names"]))
        state = self.tree["optimizer"]["state"]
        self.tree["optimizer"]["state"] = {np.int64(key): state[key] | {"step": np.uint8(200)} for key in state}
        for source in self.in_each_protocol(self.tree):
            index = self.assert_converts(source)
            self.assertEqual(
                index["groups"][0], {"lr": 0.1, "beta1": 0.75, "beta2": 0.875, "eps": 1e-6, "weight_decay": 0}
            )
            self.assertEqual(
                index["groups"][1], {"lr": 0.3, "beta1": 0.8, "beta2": 0.95, "eps": 0.25, "weight_decay": 2}
            )
            self.assertEqual(index["parameters"]["up.bias"]["steps"], 200)

    def test_betas_from_omegaconf_are_read(self) -> None:
        """The objects have OmegaConf's names and attributes."""
        modules = {name: types.ModuleType(name) for name in ("omegaconf", "omegaconf.listconfig", "omegaconf.nodes")}

        def instance(module: str, name: str, **attributes: object) -> object:
            made = vars(modules[module]).setdefault(name, type(name, (), {"__module__": module}))()
            vars(made).update(attributes)
            return made

        betas = instance("omegaconf.listconfig", "ListConfig", _parent=None)
        betas._content = [instance("omegaconf.nodes", "AnyNode", _val=value, _parent=betas) for value in (0.5, 0.75)]
        self.tree["optimizer"]["param_groups"][0]["betas"] = betas
        with mock.patch.dict(sys.modules, modules):
            source = self.saved(self.tree)
        group = self.assert_converts(source)["groups"][0]
        self.assertEqual((group["beta1"], group["beta2"]), (0.5, 0.75))

    def test_an_object_where_state_is_needed_is_refused(self) -> None:
        model, saved = self.tree["model"], self.tree["optimizer"]
        first, second = saved["param_groups"]
        for words, changes in {
            r"param_groups\[0\]\['lr'\] is <decimal.Decimal>": {
                "param_groups": [first | {"lr": decimal.Decimal(1)}, second]
            },
            r"state\['0'\]\['exp_avg'\] is <numpy": {"state": saved["state"] | {0: {"exp_avg": np.ones(3)}}},
            "where the file has <collections.UserDict>": {"state": collections.UserDict(saved["state"])},
        }.items():
            self.assert_refused(words, self.saved({"model": model, "optimizer": saved | changes}))
        for words, value in {
            "'base.bias' is <torch.Tensor of torch.float8_e4m3fn>": torch.ones(3, dtype=torch.float8_e4m3fn),
            "'base.bias' is <torch._utils._rebuild_sparse_tensor>": torch.ones(3).to_sparse(),
            "'base.bias' is <torch.Tensor that is a negated": torch.ones(3)._neg_view(),
            "the model's 'base.bias <numpy": np.ones(3),
        }.items():
            self.assert_refused(words, self.saved(self.tree | {"model": model | {"base.bias": value}}))
        self.assert_refused("no optimizer's state dict.*<convert_runs.Net>", self.saved(Net()))
        self.assert_refused(
            "'optimizer <torch.optim.adamw.AdamW>'", self.saved(self.tree | {"optimizer": self.optimizer})
        )
        self.assert_refused(
            "no model's state dict.*'model <convert_runs.Net>'", self.saved(self.tree | {"model": Net()})
        )
        for key, value in ("student", Net()), ("model", collections.UserDict(model)):
            source = self.saved({key: value, "ema": model, "optimizer": saved})
            self.assert_refused(f"pickled object under '{key}'.*--model-key", source)

    def test_no_code_of_a_file_runs(self) -> None:
        marker = self.folder / "marker"
        for hook in RunsCommand(marker), LeavesMarker(marker):
            for source in self.in_each_protocol(self.tree | {"hook": hook}):
                self.assert_converts(source)
                self.assertRegex(self.report, "Left out: 'hook <posix.(system|mkdir)>'")
            self.assert_refused("no model's state dict.*<posix", self.saved(self.tree | {"model": hook}))
            self.assertFalse(marker.exists())
        torch.load(source, weights_only=False)
        self.assertTrue(marker.exists(), "these files would not have shown it")
