"""Muon's kin, models that are divided between two ranks, and quantised transfers."""

import copy
from collections.abc import Callable

import torch
import torch.distributed as dist
import zerocore as zc
from safetensors.torch import load_file
from support import STAGES, Case, Reference, batch, net, optimizer, train
from torch import nn


class Divided(nn.Module):
    """GPT-2's fused QKV, cut by heads, and two experts. With no rank it is the whole model."""

    def __init__(self, rank: int | None = None) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.gain, qkv = nn.Parameter(torch.rand(8)), torch.randn(8, 3, 2, 6)
        self.qkv = nn.Parameter((qkv if rank is None else qkv[:, :, rank]).flatten(1).clone())
        self.experts = nn.ModuleList(nn.Linear(8, 20, bias=False) for _ in range(2))
        if rank is not None:
            self.experts[1 - rank].to("meta")

    def heads(self, x: torch.Tensor) -> torch.Tensor:
        return (x * self.gain @ self.qkv).sin().sum()

    def expert(self, number: int, x: torch.Tensor) -> torch.Tensor:
        return self.experts[number](x).cos().sum()


def muons_step(weight: torch.Tensor, gradient: torch.Tensor) -> None:
    """With no momentum or decay, in double."""
    x = gradient.double() / gradient.double().norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    weight.data -= 0.01 * max(1, x.shape[0] / x.shape[1]) ** 0.5 * x.float()


class Layouts(Case):
    def test_muon_takes_a_cut_matrix_whole_and_an_expert_where_it_lives(self) -> None:
        x = torch.cat([batch(step, 0) for step in range(4)])
        whole = Divided()
        (whole.heads(x) + (whole.expert(0, x) + whole.expert(1, x)) / 2).backward()
        norm = nn.utils.get_total_norm([parameter.grad for parameter in whole.parameters()])
        whole.gain.data -= 0.01 * whole.gain.grad
        matrices = [*zip(whole.qkv.chunk(3, 1), whole.qkv.grad.chunk(3, 1), strict=True)]
        for weight, gradient in matrices + [(expert.weight, expert.weight.grad) for expert in whole.experts]:
            muons_step(weight, gradient)
        for stage in STAGES:
            opt = optimizer(
                model := Divided(self.rank),
                stage,
                groups=[{"params": ["gain"], "rule": "sgd"}, {"rule": "muon", "momentum": 0, "weight_decay": 0}],
                matrices={"qkv": [(8, 12, 3)]},
                along_columns=["qkv"],
                parts={"qkv": zc.Part(-1, 2, self.rank, segments=3)},
                sum_over_parts=["gain"],
                owners={"experts.0": [0], "experts.1": [1]},
            )
            (model.heads(x) + model.expert(self.rank, x)).backward()
            own_columns = whole.qkv.grad.view(8, 3, 2, 6)[:, :, self.rank].flatten(1)
            torch.testing.assert_close(model.qkv.grad.clone(), own_columns)
            self.assertAlmostEqual(opt.step().grad_norm, norm.item(), delta=1e-3)
            self.assert_masters(opt, whole)
            opt.load_state_dict(opt.state_dict())
            opt.save_pretrained(self.folder)
            opt.write("qkv", torch.zeros(8, 36))
            opt.import_weights(self.folder)
            self.assert_masters(opt, whole)

    def test_experts_inside_a_gathered_layer_train_and_are_exported_with_their_owners_buffers(self) -> None:
        class Layer(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.router = nn.Linear(8, 8)
                self.experts = nn.ModuleList(nn.BatchNorm1d(8, momentum=1) for _ in range(2))

            def forward(self, x: torch.Tensor, expert: int) -> torch.Tensor:
                return self.experts[expert](self.router(x)).sin().sum()

        torch.manual_seed(0)
        reference = Reference(model := nn.ModuleList([Layer()]), torch.optim.SGD)
        opt = optimizer(model, 3, rule="sgd", layers=[Layer], owners={"0.experts.0": [0], "0.experts.1": {1}})
        for step in range(2):
            model[0](batch(step), self.rank).backward()
            opt.step()
            reference.backward(lambda whole, rank, step=step: whole[0](batch(step, rank), rank))
            reference.step()
        opt.save_pretrained(self.folder)
        torch.testing.assert_close(load_file(self.folder / "model.safetensors"), reference.model.state_dict())

    def test_an_expert_that_its_owner_has_no_values_for_is_refused_on_all_ranks(self) -> None:
        opt = optimizer(Divided(self.rank), owners={"experts": [1]}, parts={"qkv": (1, 2, self.rank, 3)})
        with self.refused("'experts.0.weight' came from the meta device"):
            opt.step()
        with self.refused("owners names 'expert', which the model lacks"):
            optimizer(Divided(), owners={"expert": [0]})

    def assert_resumes(self, build: Callable[[nn.Module], zc.Optimizer], by_state_dict: bool) -> zc.Optimizer:
        opt = build(model := net())
        train(model, opt, range(2))
        again = build(other := net(1))
        if by_state_dict:
            other.load_state_dict(model.state_dict())
            again.load_state_dict(copy.deepcopy(opt.state_dict()))
        else:
            opt.save(self.folder / "saved")
            again.load(self.folder / "saved")
        train(model, opt, range(2, 4))
        train(other, again, range(2, 4))
        for name in opt.rules:
            self.assertTrue(torch.equal(again.read(name), opt.read(name)), name)
        return opt

    def test_one_word_chooses_normuon_whose_rows_are_in_the_state_dict(self) -> None:
        settings = {"rule": "normuon", "polar_express": True, "betas": (0.9, 0.99), "beta2": 0.8}
        opt = self.assert_resumes(lambda model: optimizer(model, **settings), by_state_dict=True)
        self.assertEqual([opt.rules["blocks.0.up.weight"], opt.rules["last.weight"]], ["normuon", "adamw"])
        self.assertEqual([opt.param_groups[0]["beta2"], opt.param_groups[1]["betas"]], [0.8, (0.9, 0.99)])
        self.assertEqual(opt.read_moment("blocks.0.up.weight", "second_momentum_buffer").count_nonzero(), 32)

    def test_a_quantised_run_resumes_and_its_replicas_agree(self) -> None:
        opt = self.assert_resumes(lambda model: optimizer(model, gradient_bits=4, weight_bits=4), by_state_dict=False)
        weight, master = opt.model.first.weight.detach().clone(), opt.read("first.weight")
        self.assertTrue(0 < (weight - master).abs().max() < 0.01 / 7)
        dist.broadcast(first := weight.clone(), 0)
        self.assertTrue(torch.equal(first, weight))
        self.assertTrue(torch.equal(opt.state_dict()["state"][0]["master"], master))
        opt.model.first.weight.detach().mul_(2)
        with self.refused("under weight_bits it is only close to its master"):
            opt.read("first.weight")
        self.assertTrue(torch.equal(opt.read("first.weight"), master))
