"""A run never changes its update rule on the way, unless the user says so."""

import json
from pathlib import Path

import torch
from convert_runs import AFTER, BEFORE, Net, adamw, groups_of
from convert_support import RULES, Converting, Optimizer, assert_same, edit_index, names_of, peer, train

MUON = {"lr": 0.02, "weight_decay": 0.1, "momentum": 0.95, "nesterov": True, "eps": 1e-7, "match_rms_adamw": False}
MUON |= {"ns_a": 3.4445, "ns_b": -4.775, "ns_c": 2.0315, "ns_steps": 5}


def settings_of(optimizer: Optimizer) -> list[dict]:
    """As docs/converting.md writes them."""
    groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    return json.loads(json.dumps(groups, default=float))


class Rules(Converting):
    def checkpoint_of(self, rule: str, **changes: object) -> Path:
        self.model = Net()
        self.optimizer = RULES[rule](groups_of(self.model, named=True))
        self.names = self.names_flag(names_of(self.model, self.optimizer))
        edit_index(ours := self.convert(self.saved_run(self.model, self.optimizer)), **changes)
        return ours

    def assert_goes_on(self, path: Path, make: object) -> None:
        """Bit for bit as the run that was saved."""
        back = torch.load(path, weights_only=True)
        (other := Net()).load_state_dict(back["model"])
        (again := make(groups_of(other))).load_state_dict(back["optimizer"])
        train(self.model, self.optimizer, AFTER)
        train(other, again, AFTER)
        torch.testing.assert_close(other.state_dict(), self.model.state_dict(), rtol=0, atol=1e-7)

    def test_each_rule_is_named_on_the_way_in_and_back(self) -> None:
        classes = {"AdamW": "optim.AdamW", "Adam": "optim.Adam", "Sgd": "optim.SGD", "Lion": "lion-pytorch's"}
        for rule, make in RULES.items():
            with self.subTest(rule):
                self.assertEqual(peer.read_index(ours := self.checkpoint_of(rule))["rules"], [rule] * 2)
                self.assert_goes_on(self.convert(ours, self.names), make)
                self.assertRegex(self.report, f"Resume it with .*{classes[rule]}\n")

    def test_adamws_file_decays_as_adamw_even_in_adam(self) -> None:
        self.assert_goes_on(self.convert(self.checkpoint_of("AdamW"), self.names), torch.optim.Adam)

    def test_groups_of_adam_and_of_adamw_go_both_ways(self) -> None:
        groups = groups_of(model := Net(), named=True)
        groups[0] |= {"weight_decay": 0.3, "decoupled_weight_decay": True}
        self.model, self.optimizer = model, torch.optim.Adam(groups)
        ours = self.convert(self.saved_run(model, self.optimizer))
        self.assertEqual(peer.read_index(ours)["rules"], ["AdamW", "Adam"])
        self.assertIn("zc::PerGroup", self.report)
        self.assert_goes_on(self.convert(ours, self.names_flag(names_of(model, self.optimizer))), torch.optim.Adam)
        self.assertIn("Resume it with torch.optim.Adam\n", self.report)

    def test_an_older_pytorchs_file_gets_no_rule_that_it_does_not_show(self) -> None:
        for group in (tree := self.named_run())["optimizer"]["param_groups"]:
            del group["decoupled_weight_decay"]
        self.assertEqual(peer.read_index(self.convert(source := self.saved(tree)))["rules"], [None, None])
        self.assertIn("the files do not say which", self.report)
        self.assertEqual(peer.read_index(self.convert(source, "--rule=AdamW"))["rules"], ["AdamW", "AdamW"])

    def test_a_rule_that_pytorch_would_continue_differently_is_refused(self) -> None:
        for rules in ["Lamb", "Lamb"], ["AdamW", "Lamb"], ["Cautious", "Cautious"]:
            ours = self.checkpoint_of("AdamW", rules=rules)
            self.assert_refused(f"is of {rules[1]}, which torch.optim.AdamW would", ours, self.names)
            self.assert_refused(f"is of {rules[1]}.* (not |torch.optim.)AdamW", ours, self.names, "--rule=AdamW")
        self.assert_goes_on(self.convert(ours, self.names, "--rule=AdamW", "--allow-loss=rules"), adamw)
        self.assert_refused("is of Adam, not AdamW", self.checkpoint_of("Adam"), self.names, "--rule=AdamW")
        for version in 1, 3:
            ours = self.checkpoint_of("Sgd", rules=["Muon"] * 2, groups=[MUON] * 2, version=version)
            self.assert_refused("Muon took .* as the matrices that it declares", ours, self.names)
        ours = self.checkpoint_of("Lion", groups=lambda old: [group | {"rho": 0.5} for group in old])
        self.assert_refused("Lion is not the built-in one", ours, self.names)
        edit_index(ours, version=1)
        self.assert_refused("a rule with the settings .*'rho'", ours, self.names)

    def test_muon_goes_both_ways_alone_or_beside_the_other_parameters_optimizer(self) -> None:
        def optimizers_of(model: Net) -> dict[str, Optimizer]:
            trained = [(name, value) for name, value in model.named_parameters() if value.requires_grad]
            matrices = [pair for pair in trained if pair[1].dim() == 2]
            muon = torch.optim.Muon(matrices, 0.02, momentum=0.9, ns_steps=4, adjust_lr_fn="match_rms_adamw")
            return {"muon": muon, "optimizer": adamw([pair for pair in trained if pair[1].dim() != 2])}

        def go_on(model: Net, optimizers: dict[str, Optimizer], steps: range) -> None:
            for optimizer in optimizers.values():
                train(model, optimizer, steps)

        go_on(model := Net(), optimizers := optimizers_of(model), BEFORE)
        source = self.saved({"model": model.state_dict()} | {key: o.state_dict() for key, o in optimizers.items()})
        index = peer.read_index(ours := self.convert(source))
        self.assertEqual(index["rules"], ["Muon", "AdamW"])
        changed = {"momentum": 0.9, "ns_steps": 4, "match_rms_adamw": True}
        self.assertEqual(index["groups"][0], MUON | changed)
        self.assertIn("zc::PerGroup<zc::Muon, zc::AdamW>", self.report)
        groups = [names_of(model, optimizer)["groups"][0] for optimizer in optimizers.values()]
        names = names_of(model, optimizers["muon"]) | {"groups": groups}

        back = torch.load(self.convert(ours, self.names_flag(names)), weights_only=True)
        (other := Net()).load_state_dict(back["model"])
        for key, optimizer in (again := optimizers_of(other)).items():
            optimizer.load_state_dict(back[key])
        go_on(model, optimizers, AFTER)
        go_on(other, again, AFTER)
        assert_same(other.state_dict(), model.state_dict())

        alone = self.convert(source, "--optimizer-key=muon")
        self.assertIn("Resume it with zc::Muon\n", self.report)
        names = self.names_flag(names | {"groups": groups[:1]})
        assert_same(torch.load(self.convert(alone, names))["optimizer"]["state"], torch.load(source)["muon"]["state"])
        edit_index(alone, groups=[MUON | {"polar_express": True}])
        self.assert_refused("has polar_express, which torch.optim.Muon lacks", alone, names)

    def test_several_rules_are_refused(self) -> None:
        def with_own_moments(entries: dict) -> dict:
            return {n: entry | ({"moments": ["exp_avg"]} if entry["group"] else {}) for n, entry in entries.items()}

        ours = self.checkpoint_of("AdamW", rules=["AdamW", "Lion"], parameters=with_own_moments)
        self.assert_refused(r"several update rules \('AdamW', 'Lion'\)", ours, self.names)

    def test_an_unnamed_sgd_or_lion_needs_no_flag(self) -> None:
        for rule in "Sgd", "Lion":
            self.assert_goes_on(self.convert(self.checkpoint_of(rule, version=1), self.names), RULES[rule])
            self.assertIn(f"moments and settings are {rule}'s", self.report)

    def test_unnamed_moments_of_adam_convert_with_a_warning(self) -> None:
        for changes in {"version": 1}, {"rules": [None, None]}:
            status, errors = self.call(self.checkpoint_of("Adam", **changes), back := next(self.paths), self.names)
            self.assertEqual(status, 0)
            self.assertRegex(errors, r"\Awarning: .*Lamb.*--rule\n\Z")
            self.assert_goes_on(back, RULES["Adam"])

    def test_evidence_of_another_rule_is_a_refusal(self) -> None:
        ours = self.checkpoint_of("AdamW", version=2)  # with an eps of 1e-6
        self.assert_refused("default of Lamb, which torch.optim.AdamW.*--rule", ours, self.names)
        self.assert_refused("is of Lamb, which torch.optim.AdamW", ours, self.names, "--rule=Lamb")
        self.assert_refused("is of AdamW or Adam or Lamb, not Sgd", ours, self.names, "--rule=Sgd")
        self.assert_goes_on(self.convert(ours, self.names, "--rule=AdamW"), adamw)
        self.assertEqual(
            peer.read_index(self.convert(ours, "--format-version=3", "--rule=Lamb"))["rules"], ["Lamb"] * 2
        )
        ours = self.checkpoint_of("Adam", version=1, policies={"Update": {"phase": 0}})
        self.assert_refused("state that no built-in one has: 'phase'", ours, self.names)

    def test_the_optimizer_that_will_load_it_must_have_the_rule(self) -> None:
        ours, names = self.checkpoint_of("Adam"), names_of(self.model, self.optimizer)
        for words, make in {
            "is of Adam, and the optimizer of --names is AdamW": adamw,
            "is of Adam, and the optimizer of --names is Sgd": torch.optim.SGD,
            "amsgrad=True": lambda groups: torch.optim.Adam(groups, amsgrad=True),
        }.items():
            self.assert_refused(words, ours, self.names_flag(names | {"settings": settings_of(make(groups_of(Net())))}))

    def test_a_schedule_and_an_implementation_survive_the_way_back(self) -> None:
        def build() -> tuple:
            optimizer = torch.optim.AdamW(groups_of(model := Net(), named=True), fused=True)
            return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10)

        def go(run: tuple, steps: range) -> None:
            for step in steps:
                train(*run[:2], [step])
                run[2].step()

        go(first := build(), BEFORE)
        ours = self.convert(self.saved({"model": first[0].state_dict(), "optimizer": first[1].state_dict()}))
        self.assertRegex(self.report, "Left out of the groups: .*fused = True, True; .*initial_lr = 0.002, 0.002")
        second = build()
        back = torch.load(
            self.convert(ours, self.names_flag(names_of(*second[:2]) | {"settings": settings_of(second[1])}))
        )
        for part, saved in zip(second, (back["model"], back["optimizer"], first[2].state_dict()), strict=True):
            part.load_state_dict(saved)
        self.assertTrue(second[1].param_groups[0]["fused"])
        go(first, AFTER)
        go(second, AFTER)
        assert_same(second[0].state_dict(), first[0].state_dict())
