"""Input that cannot be converted gives one line, and leaves nothing."""

import os

import torch
from convert_runs import Net, adamw, groups_of
from convert_support import Converting, names_of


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
            "not AdamW, Adam, SGD, Lion or Muon": optim.RMSprop,
        }.items():
            with self.subTest(words):
                source = self.saved_run(model := Net(), make(model.named_parameters()))
                self.assert_refused(words, source, *["--rule=Adam"] * (make is optim.Adamax))
        self.assert_refused("is AdamW, not Adam", self.source, "--rule=Adam")
        self.assert_refused("has Adam's settings, not Lamb's", self.source, "--rule=Lamb")
        self.assert_refused("float64", self.saved_run(model := Net().double(), adamw(model.named_parameters())))

    def test_an_unknown_setting_needs_a_word_from_the_user(self) -> None:
        source = self.saved_run(model := Net(), adamw([{"params": model.named_parameters(), "lr_scale": 2}]))
        self.assert_refused("'lr_scale'.*--ignore-setting", source)
        self.convert(source, "--ignore-setting=lr_scale")

    def test_bad_input_gives_one_line(self) -> None:
        self.assert_refused("does not exist", self.folder / "nothing")
        self.assert_refused("has none of", self.folder)
        self.assert_refused("unrecognized arguments", self.source, "--fast")
        self.assert_refused("'all' is none of rules", self.source, "--allow-loss=seed,all")
        self.assert_refused("invalid choice", self.source, "--format-version=4")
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
        self.assert_refused("must be a list of objects", ours, self.names_flag(self.names | {"settings": [1, 2]}))
        self.assert_refused("--names does not apply", ours, self.names_flag(self.names), "--format-version=3")
        self.assert_refused("lacks 'x'", ours, self.names_flag({"groups": [groups[0], ["x"]]}))
