"""Averages, loss scales and extra state are carried or refused, and so are values that are not finite."""

import math

import torch
from convert_runs import AFTER, Net, adamw, groups_of
from convert_support import Converting, assert_same, edit_index, names_of, peer, read_field, train
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn


class State(Converting):
    def setUp(self) -> None:
        super().setUp()
        self.tree = self.named_run()
        self.names = self.names_flag(names_of(self.model, self.optimizer))

    def test_a_moving_average_goes_both_ways(self) -> None:
        ema = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        for step in AFTER:
            train(self.model, self.optimizer, [step])
            ema.update_parameters(self.model)
        source = self.saved(self.tree | {"ema": ema.state_dict()})
        self.assertNotIn("average", peer.read_index(self.convert(source)))
        self.assertIn("Left out: 'ema'\n", self.report)

        ours = self.convert(source, "--average-key=ema")
        self.assertIn("average_decay", self.report)
        expected = {name: value for name, value in ema.module.named_parameters() if value.requires_grad}
        assert_same(read_field(ours, "weight_average"), expected)
        back = self.convert(ours, self.names)
        assert_same(torch.load(back, weights_only=True)["weight_average"], ema.module.state_dict())
        assert_same(read_field(self.convert(back), "weight_average"), expected)

    def test_an_average_must_fit_the_model(self) -> None:
        source = self.saved(self.tree | {"ema": {"gate.bias": torch.ones(2)}})
        self.assert_refused("average lacks 'head.bias'", source, "--average-key=ema")
        self.assert_refused("no average under 'swa'", source, "--average-key=swa")
        source = self.saved(self.tree | {"ema": self.tree["model"] | {"gate.bias": torch.ones(2)}})
        self.assert_refused(r"average of 'gate.bias' .* shape \[2\]", source, "--average-key=ema")

    def test_what_is_not_finite_is_refused_in_every_direction(self) -> None:
        self.tree["weight_average"] = Net().state_dict()
        state = self.optimizer.state[self.model.embed.weight]
        weights = {"weight": self.tree["model"], "weight_average": self.tree["weight_average"]}
        for field, tensor in ({key: value["embed.weight"] for key, value in weights.items()} | state).items():
            for bad in (math.nan, math.inf, -math.inf) if field != "step" else ():
                tensor[-1, 3] = bad
                words = f"the {field} of 'embed.weight' holds {bad}.*--allow-non-finite"
                self.assert_refused(words, source := self.saved(self.tree))
                ours = self.convert(source, "--allow-non-finite")
                assert_same(read_field(ours, field)["embed.weight"], tensor)
                for flag in self.names, "--format-version=3":
                    self.assert_refused(words, ours, flag)
                    self.convert(ours, flag, "--allow-non-finite")
                tensor[-1, 3] = 0

    def test_an_untrainable_parameter_may_be_infinite_but_not_nan(self) -> None:
        self.tree["model"]["base.bias"][0] = -math.inf
        back = torch.load(self.convert(self.convert(self.saved(self.tree)), self.names))
        assert_same(back["model"], self.tree["model"])
        self.tree["model"]["base.bias"][1] = math.nan
        self.assert_refused("the weight of 'base.bias' holds nan", self.saved(self.tree))

    def test_a_scalers_options_are_shown_and_can_be_given_back(self) -> None:
        scaler = torch.amp.GradScaler("cpu", 8, growth_factor=4, backoff_factor=0.25, growth_interval=5000).state_dict()
        ours = self.convert(self.saved(self.tree | {"scaler": scaler | {"_growth_tracker": 3000}}))
        self.assertIn("zc::DynamicScale({.growth = 4, .backoff = 0.25, .interval = 5000})", self.report)
        names = self.names_flag(names_of(self.model, self.optimizer) | {"scaler": scaler})
        self.assertEqual(torch.load(self.convert(ours, names))["scaler"], scaler | {"_growth_tracker": 3000})
        # With the default interval it is due to grow at the next step, as DynamicScale would be.
        self.assertEqual(torch.load(self.convert(ours, self.names))["scaler"]["_growth_tracker"], 1999)
        self.assertIn("default interval", self.report)
        self.assert_refused("loss scale is inf", self.saved(self.tree | {"scaler": scaler | {"scale": math.inf}}))

    def test_a_setting_that_is_not_finite_stays_a_number(self) -> None:
        ours = self.convert(self.saved(self.tree))
        edit_index(ours, groups=lambda old: [group | {"eps": "inf"} for group in old])
        self.assertEqual(torch.load(self.convert(ours, self.names))["optimizer"]["param_groups"][0]["eps"], math.inf)

    def test_a_modules_extra_state_is_not_dropped_unasked(self) -> None:
        class Counting(Net):
            def get_extra_state(self) -> dict:
                return {"seen": 5}

        source = self.saved_run(model := Counting(), optimizer := adamw(groups_of(model, named=True)))
        self.assert_refused("the model's '_extra_state'.*--allow-loss extra_state", source)
        self.assert_holds(self.convert(source, "--allow-loss=extra_state"), model, optimizer)
        self.assertIn("Left out: 'model/_extra_state'", self.report)
