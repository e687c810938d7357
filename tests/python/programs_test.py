"""Seeded random modules and loops, against DistributedDataParallel with torch.optim, on 1 to 3 ranks."""

import copy
import os
import random

import torch
import torch.distributed as dist
import zerocore as zc
from support import Block, Case
from torch import nn
from torch.utils.checkpoint import checkpoint

RULES = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}


class Drawn(nn.Module):
    def __init__(self, draw: random.Random) -> None:
        super().__init__()
        width = draw.choice([3, 8, 33])
        self.embedding, self.head = nn.Embedding(11, width), nn.Linear(width, 11)
        self.blocks = nn.ModuleList(Block(width) for _ in range(draw.randint(1, 4)))
        self.gain = nn.Parameter(torch.tensor(1.0))
        if draw.random() < 0.5:
            self.head.weight = self.embedding.weight
        if draw.random() < 0.3:
            self.blocks[-1].up.weight = self.blocks[0].up.weight
        for parameter in self.blocks.parameters():
            parameter.requires_grad_(draw.random() > 0.15)
        self.recomputes = True

    def forward(self, tokens: torch.Tensor, path: list[tuple[int, str]]) -> torch.Tensor:
        x = self.embedding(tokens)
        for index, how in path:
            block = self.blocks[index]
            if how == "inside":  # around the block's own call
                x = x + block.down(torch.sin(nn.functional.linear(x, block.up.weight)))
            elif how == "transposed":
                x = x + torch.tanh(x @ block.down.weight) @ block.down.weight.T
            elif how != "plain" and self.recomputes:
                x = checkpoint(block, x, use_reentrant=how == "reentrant")
            else:
                x = block(x)
        return nn.functional.cross_entropy(self.head(x) * self.gain, tokens.roll(1))


class Programs(Case):
    def test_the_communicator_conforms(self) -> None:
        zc._core.check_communicator(dist.group.WORLD)

    def test_random_programs_give_ddps_norms_and_weights(self) -> None:
        groups = [dist.new_group(list(range(size))) for size in range(1, dist.get_world_size() + 1)]
        for seed in range(int(os.environ.get("ZEROCORE_PYTHON_PROGRAMS", "72"))):
            if self.rank <= seed % len(groups):
                with self.subTest(seed=seed):
                    self.perform(seed, groups[seed % len(groups)])

    def perform(self, seed: int, group: dist.ProcessGroup) -> None:
        draw, own = random.Random(seed), random.Random(seed * 10 + self.rank + 10**6)
        torch.manual_seed(seed + 1000 * self.rank)  # Both sides start from rank 0's weights.
        model = Drawn(draw)
        plain = copy.deepcopy(model)
        plain.recomputes = False
        wrapped = nn.parallel.DistributedDataParallel(plain, process_group=group, find_unused_parameters=True)
        rule, clip, own_clipping = draw.choice(list(RULES)), draw.choice([None, 0.3]), draw.random() < 0.5
        settings = {"lr": 0.01, "weight_decay": 0.05} | ({"momentum": 0.9} if rule == "sgd" else {"eps": 1e-4})

        def groups_of(module: nn.Module) -> list[dict]:
            parameters = list(module.parameters())
            return [{"params": parameters[::2]}, {"params": parameters[1::2], "lr": 0.003, "weight_decay": 0}]

        expected = RULES[rule](groups_of(plain), **settings)
        opt = zc.Optimizer(
            model,
            groups_of(model),
            process_group=group,
            rule=rule,
            stage=seed // 3 % 4,
            precision="f32",
            max_grad_norm=None if own_clipping else clip,
            chunk_bytes=draw.choice([256, 1 << 20]),
            timeout=60,
            defer_update=draw.random() < 0.2,
            prefetch_depth=draw.randint(0, 2),
            **settings,
        )
        schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in (opt, expected)]
        paths = own if draw.random() < 0.5 else draw
        for _ in range(4):
            for _ in range(draw.randint(1, 2)):
                ways = ["plain", "plain", "reentrant", "recomputed", "inside", "transposed"]
                path = [(paths.randrange(len(model.blocks)), paths.choice(ways)) for _ in range(paths.randint(0, 4))]
                tokens = torch.randint(11, (6,))
                loss = model(tokens, path)
                dist.all_reduce(loss.detach().clone(), group=group)
                loss.backward()
                dist.barrier(group)
                wrapped(tokens, path).backward()  # Its own reductions serve no one.
            norm = nn.utils.clip_grad_norm_(plain.parameters(), clip or float("inf")).item()
            if own_clipping and clip:
                self.assertAlmostEqual(nn.utils.clip_grad_norm_(model.parameters(), clip).item() / norm, 1, delta=2e-5)
            result = opt.step()
            self.assertAlmostEqual(result.grad_norm / norm, 1, delta=2e-5)
            unused = [name for name, p in plain.named_parameters() if p.requires_grad and p.grad is None]
            self.assertEqual(result.without_gradient, unused)
            expected.step()
            for each in (opt, expected):
                each.zero_grad()
            for schedule in schedules:
                schedule.step()
        self.assert_masters(opt, plain)
