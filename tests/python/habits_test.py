"""What PyTorch scripts do: it works, or is refused with its cause."""

import copy
import functools
import gc
import io
import weakref

import torch
import torch.distributed as dist
import zerocore as zc
from support import STAGES, Block, Case, Reference, batch, net, optimizer, train
from torch import nn
from torch.utils.checkpoint import checkpoint


class Works(Case):
    def test_clipping_gives_pytorchs_norms_and_weights(self) -> None:
        for stage in STAGES:
            reference = Reference(model := net())
            opt = optimizer(model, stage)
            for step, expected in enumerate(reference.train(range(3), clip=0.1)):
                model(batch(step)).backward()
                self.assertAlmostEqual(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item(), expected, delta=1e-5)
                self.assertAlmostEqual(sum(p.grad.norm() ** 2 for p in model.parameters()).item(), 0.01, delta=1e-6)
                opt.step()
                self.assertIsNone(model.first.weight.grad)
            self.assert_masters(opt, reference.model)

    def test_a_gradient_can_be_read_and_one_rank_alone_can_log_a_norm(self) -> None:
        reference = Reference(model := net())
        opt = optimizer(model, 3)
        reference.backward(lambda plain, rank: plain(batch(0, rank)))
        expected = reference.model.blocks[1].up.weight.grad
        model(batch(0)).backward()
        torch.testing.assert_close(model.blocks[1].up.weight.grad.clone(), expected)
        opt.zero_grad()
        model(batch(0)).backward()
        if self.rank == 0:
            self.assertAlmostEqual(model.blocks[1].up.weight.grad.norm().item(), expected.norm().item(), delta=1e-6)
        self.assertTrue(opt.step().applied)

    def test_a_tied_embeddings_gradients_are_summed_in_the_heads(self) -> None:
        def tied() -> nn.Module:
            torch.manual_seed(0)
            model = nn.Sequential(nn.Embedding(1 << 14, 64), nn.Linear(64, 1 << 14, bias=False))
            model[1].weight = model[0].weight
            return model

        tokens = torch.arange(8)
        (plain := tied())(tokens).square().mean().backward()
        opt = optimizer(model := tied(), 2)
        addresses = []
        logits = model(tokens)
        logits.grad_fn.register_hook(lambda gradients, _: addresses.append(gradients[1].data_ptr()))
        model[0].weight.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
        logits.square().mean().backward()
        self.assertEqual(addresses, [addresses[0]] * 2)
        torch.testing.assert_close(model[0].weight.grad.clone(), plain[0].weight.grad)
        opt.zero_grad()

    def test_zero_grad_drops_one_of_two_losses_on_a_graph(self) -> None:
        for stage in STAGES:
            model = nn.Sequential(nn.Linear(1, 1, bias=False))
            nn.init.ones_(model[0].weight)
            opt = optimizer(model, stage, rule="sgd", lr=0.25)
            y = model(torch.ones(1)).sum()
            (2 * y).backward(retain_graph=True)
            (model if stage % 2 else opt).zero_grad()
            y.backward()
            opt.step()
            self.assertEqual(opt.read("0.weight").item(), 0.75)

    def test_a_generator_and_its_critic_train_as_under_pytorch(self) -> None:
        torch.manual_seed(0)
        models = nn.Sequential(nn.Linear(8, 8), Block(8)), net()
        plain = copy.deepcopy(models)
        sides = [
            (models, [optimizer(m, 3) for m in models], [self.rank]),
            (plain, [torch.optim.AdamW(m.parameters(), 0.01) for m in plain], [0, 1]),
        ]
        for (generator, critic), (of_generator, of_critic), ranks in sides:
            for step in range(3):
                of_critic.zero_grad()
                (sum(critic(generator(batch(step, rank)).detach()) for rank in ranks) / len(ranks)).backward()
                of_critic.step()
                of_generator.zero_grad()
                (-sum(critic(generator(batch(step, rank))) for rank in ranks) / len(ranks)).backward()
                of_generator.step()
        for opt, expected in zip(sides[0][1], plain, strict=True):
            self.assert_masters(opt, expected)

    def test_a_scheduler_that_cycles_the_betas(self) -> None:
        reference = Reference(model := net())
        opt = optimizer(model)
        schedules = [
            torch.optim.lr_scheduler.OneCycleLR(each, 0.02, total_steps=5) for each in (opt, reference.optimizer)
        ]
        for step in range(4):
            train(model, opt, range(step, step + 1))
            reference.train(range(step, step + 1))
            for schedule in schedules:
                schedule.step()
        self.assert_masters(opt, reference.model)

    def test_autocast_and_both_kinds_of_checkpointing(self) -> None:
        for stage in STAGES:
            reference = Reference(model := net(), torch.optim.SGD)
            model.call = functools.partial(checkpoint, use_reentrant=stage % 2 == 0)
            opt = optimizer(model, stage, rule="sgd")
            under_autocast = torch.autocast("cpu")(lambda module, rank: module(batch(0, rank)))
            under_autocast(model, self.rank).backward()
            opt.step()
            reference.backward(under_autocast)
            reference.step()
            self.assert_masters(opt, reference.model)

    def test_compiled_blocks(self) -> None:
        for stage, before, backend in (
            (2, True, "inductor"),
            (3, True, "inductor"),
            (3, False, "aot_eager"),
            (0, False, "aot_eager"),
        ):
            reference = Reference(model := net())
            if before:
                model.blocks[1] = torch.compile(model.blocks[1], backend=backend, fullgraph=True)
            opt = optimizer(model, stage)
            if not before:
                model.blocks[1].compile(backend=backend)
            for step in range(2):
                for part in range(2):
                    model(batch(2 * step + part)).backward()
                    reference.backward(lambda plain, rank, number=2 * step + part: plain(batch(number, rank)))
                opt.step()
                reference.step()
            for (name, _), expected in zip(model.named_parameters(), reference.model.parameters(), strict=True):
                torch.testing.assert_close(opt.read(name), expected.detach(), atol=2e-5, rtol=0)

    def test_hooks_of_every_kind_see_and_change_what_they_do_in_pytorch(self) -> None:
        def add_hooks(model: nn.Module, seen: list[float]) -> None:
            block = model.blocks[1]
            block.register_forward_pre_hook(lambda module, given: given[0] * module.norm.weight)
            block.register_forward_hook(lambda module, _, result: result + module.down.bias)
            block.register_full_backward_hook(lambda _, given, __: (given[0] * 2,))
            block.up.weight.register_hook(lambda gradient: gradient * 3)
            block.up.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.sum().item()))

        for stage in STAGES:
            reference, seen, expected = Reference(model := net(), torch.optim.SGD), [], []
            opt = optimizer(model, stage, rule="sgd")
            add_hooks(model, seen)
            add_hooks(reference.model, expected)
            model(batch(0, 0)).backward()
            reference.model(batch(0, 0)).backward()
            opt.step()
            reference.step()
            self.assertEqual(seen, expected)
            self.assert_masters(opt, reference.model)

    def test_the_default_precision_takes_fp32_inputs_and_batch_norm(self) -> None:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))
        opt, losses = zc.Optimizer(model, lr=0.02, stage=3), []
        for _ in range(20):
            losses.append(nn.functional.mse_loss(model(batch(0)).float(), batch(0)[:, :1]))
            losses[-1].backward()
            opt.step()
        self.assertEqual([model[0].weight.dtype, model[1].weight.dtype], [torch.bfloat16, torch.float32])
        self.assertLess(losses[-1], losses[0] / 4)

    def test_every_rule_storage_and_placement_trains(self) -> None:
        choices = [{"rule": rule} for rule in ("adam", "sgd", "lion", "lamb", "muon")]
        choices += [{"master": master} for master in ("f32", "cast_on_gather", "split24", "none")]
        choices += [
            {"moments": "compact", "sums": "as_weights"},
            {"placement": "disk", "disk_placement": {"folder": self.folder}},
        ]
        for choice in choices:
            opt = optimizer(model := net(), 3, precision="bf16", **choice)
            before = model(batch(0)).item()
            for _ in range(4):
                train(model, opt, range(1))
            self.assertLess(model(batch(0)).item(), 0.95 * before, choice)

    def test_a_rank_generates_and_saves_alone_while_the_others_wait_in_pytorchs_barrier(self) -> None:
        reference = Reference(model := net())
        opt = optimizer(model, 3)
        for step in range(2):
            if self.rank == 0:
                with torch.no_grad():
                    torch.testing.assert_close(model(batch(9)), reference.model(batch(9)))
                torch.save(model.state_dict(), saved := io.BytesIO())
                torch.testing.assert_close(torch.load(io.BytesIO(saved.getvalue())), reference.model.state_dict())
            dist.barrier()
            train(model, opt, range(step, step + 1))
            reference.train(range(step, step + 1))
        self.assert_masters(opt, reference.model)

    def test_the_same_where_the_group_has_a_side_for_the_host_as_with_nccl(self) -> None:
        group = dist.new_group()
        zc.ranks._shared[group] = zc.ranks.Shared(dist.new_group())
        zc.ranks._wrap_collectives()
        expected = (model := net())(batch(0)).item()
        optimizer(model, 3, process_group=group)
        loss = model(batch(0)).detach() if self.rank == 0 else torch.zeros(())
        dist.all_reduce(loss, group=group)
        self.assertEqual(loss.item(), expected if self.rank == 0 else net()(batch(0, 0)).item())

    def test_state_dicts_resume_to_the_same_bits(self) -> None:
        for stage, precision in ((1, "f32"), (3, "bf16")):
            opt = optimizer(model := net(), stage, precision=precision)
            train(model, opt, range(2))
            torch.save([model.state_dict(), opt.state_dict()], saved := io.BytesIO())
            train(model, opt, range(2, 4))
            resumed = optimizer(other := net(1), stage, precision=precision, lr=0.5)
            weights, state = torch.load(io.BytesIO(saved.getvalue()))
            other.load_state_dict(weights)
            resumed.load_state_dict(state)
            train(other, resumed, range(2, 4))
            for name, _ in model.named_parameters():
                self.assertTrue(torch.equal(opt.read(name), resumed.read(name)), name)

    def test_state_dicts_pass_to_and_from_torch_optim(self) -> None:
        reference = Reference(net())
        reference.train(range(2))
        opt = optimizer(model := copy.deepcopy(reference.model), 3)
        opt.load_state_dict(reference.optimizer.state_dict())
        train(model, opt, range(2, 4))
        reference.train(range(2, 4))
        self.assert_masters(opt, reference.model)
        torch.testing.assert_close(opt.state_dict()["state"], reference.optimizer.state_dict()["state"])

    def test_writes_copies_and_closing(self) -> None:
        for stage in (2, 3):
            opt = optimizer(model := net(), stage)
            with torch.no_grad(), opt.gathered(model.blocks[0]):
                model.blocks[0].up.weight.fill_(0.5)
            nn.init.constant_(model.blocks[1].up.bias, 2)
            self.assertEqual(opt.read("blocks.0.up.weight").unique().tolist(), [0.5])
            twin, array = copy.deepcopy(model), model.blocks[1].up.bias.detach().numpy()
            train(twin, torch.optim.SGD(twin.parameters(), 0.0), range(1))
            self.assert_masters(opt, twin, 0)
            opt.close()
            self.assertEqual(array.tolist(), [2] * 32)
            torch.testing.assert_close(model.double().float().state_dict(), twin.state_dict())
            with self.refused("was closed"):
                opt.step()

    def test_the_model_outlives_its_optimizer_and_takes_another(self) -> None:
        reference = Reference(model := net(), torch.optim.SGD)
        for step in range(2):
            train(model, optimizer(model, 3, rule="sgd"), range(step, step + 1))
            gc.collect()
        reference.train(range(2))
        torch.testing.assert_close(model(batch(0)), reference.model(batch(0)))
        state = weakref.ref(zc.attachment.attachments[model])
        del model
        gc.collect()
        self.assertIsNone(state())

    def test_a_failure_in_one_ranks_backward_pass_discards_the_step(self) -> None:
        for stage in (1, 3):
            reference = Reference(model := net())
            opt = optimizer(model, stage)
            hook = model.blocks[1].up.weight.register_hook(lambda gradient: gradient if self.rank == 0 else 1 / 0)
            try:
                model(batch(0)).backward()
                self.assertEqual(opt.step().outcome, "discarded")
            except ZeroDivisionError:
                opt.zero_grad()
            hook.remove()
            train(model, opt, range(2))
            reference.train(range(2))
            self.assert_masters(opt, reference.model)

    def test_a_large_gradient_is_reduced_from_where_autograd_left_it(self) -> None:
        for rows in (8192 * 8, 8192 * 8 + 1):  # With the second, the ranks' halves need padding.
            torch.manual_seed(0)
            reference = Reference(model := nn.Sequential(nn.Embedding(rows, 128)), torch.optim.SGD)
            opt = optimizer(model, rule="sgd")
            for _ in range(2):
                model(torch.tensor([self.rank, rows - 1])).square().sum().backward()
                reference.backward(lambda plain, rank, rows=rows: plain(torch.tensor([rank, rows - 1])).square().sum())
            opt.step()
            reference.step()
            self.assert_masters(opt, reference.model)
            self.assertLess(opt.memory()["buffers"], 0.51 * 4 * 128 * rows)

    def test_a_deepspeed_files_schedule_is_followed_and_resumed(self) -> None:
        file = {
            "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
            "zero_optimization": {"stage": 3},
            "scheduler": {
                "type": "WarmupLR",
                "params": {"warmup_max_lr": "auto", "warmup_num_steps": 4, "warmup_type": "linear"},
            },
        }
        opt, rates = zc.Optimizer.from_deepspeed(model := net(), file, learning_rate=0.04), []
        for step in range(4):
            rates.append(opt.param_groups[0]["lr"])
            train(model, opt, range(step, step + 1))
        self.assertEqual(rates, [0, 0, 0.01, 0.02])
        opt.save(self.folder)
        resumed = zc.Optimizer.from_deepspeed(net(), file, learning_rate=0.04)
        resumed.load(self.folder)
        self.assertEqual([resumed.applied_steps, resumed.param_groups[0]["lr"]], [4, 0.03])


class IsRefused(Case):
    def test_wrappers(self) -> None:
        with self.refused("DistributedDataParallel"):
            optimizer(nn.parallel.DistributedDataParallel(net()))
        optimizer(model := net())
        with self.refused("DistributedDataParallel"):
            nn.parallel.DistributedDataParallel(model)
        earlier = nn.parallel.DistributedDataParallel(model := net())
        optimizer(model)
        with self.refused("DistributedDataParallel"):
            earlier(batch(0))

    def test_moving_or_converting_afterwards(self) -> None:
        opt = optimizer(model := net(), 3)
        self.assertIs(model.to("cpu:0").float(), model)
        with self.refused("'first.weight' torch.float16"):
            model.half()
        model.first.double().float()
        with self.refused("'first.weight' was given other memory"):
            model(batch(0)).backward()
        with self.refused("'first.bias' was given other memory"):
            opt.step()

    def test_losses_that_go_around_the_scale_in_f16(self) -> None:
        reference = Reference(model := net(), torch.optim.SGD)
        opt = optimizer(model, 3, precision="f16", rule="sgd", scale={"initial": 256})
        with self.refused(r"opt.scale\(loss\)"):
            model(batch(0)).backward()
        with self.refused("added to the loss after scale"):
            (opt.scale(model(batch(0))) + model(batch(1))).backward()
        (opt.scale(model(batch(0))) / 2).backward()
        self.assertAlmostEqual(opt.step(gradient_factor=2).grad_norm / reference.train(range(1))[0], 1, delta=0.01)

    def test_a_grad_scaler(self) -> None:
        opt = optimizer(model := net())
        for call in ("unscale_", "step"):
            scaler = torch.amp.GradScaler("cpu")
            scaler.scale(model(batch(0))).backward()
            with self.refused("GradScaler"):
                getattr(scaler, call)(opt)
            opt.zero_grad()

    def test_changes_to_gradients_that_a_factor_cannot_express(self) -> None:
        opt = optimizer(model := net())
        model(batch(0)).backward()
        with self.refused("'first.weight'.* is sharded"):
            nn.utils.clip_grad_value_(model.parameters(), 0.1)
        with self.refused("averages the gradients itself"):
            dist.all_reduce(model.first.weight.grad)
        nn.utils.clip_grad_norm_(model.first.parameters(), 1e-3)
        with self.refused("after the gradient's norm was taken"):
            model(batch(0)).backward()
        with self.refused("clipped or scaled alike"):
            opt.step()
        model(batch(0)).backward()
        model.first.weight.grad = None
        with self.refused("'first.weight' had its .grad assigned"):
            opt.step()
        self.assert_masters(opt, net(), 0)

    def test_the_optimizers_state_dict_on_one_rank(self) -> None:
        opt = optimizer(net())
        with self.refused(r"rank 0 is at state_dict\(\) while rank 1 is at torch.distributed.barrier\(\)"):
            opt.state_dict() if self.rank == 0 else dist.barrier()
        if self.rank == 0:
            dist.barrier()  # the one that rank 1 has begun

    def test_a_write_to_a_copy_in_a_state_dict(self) -> None:
        optimizer(model := net(), 3)
        with self.assertRaisesRegex(RuntimeError, "Inplace update"):
            model.state_dict()["blocks.0.up.weight"].zero_()

    def test_bad_arguments_by_name(self) -> None:
        for pattern, settings in {
            "did you mean 'max_grad_norm'": {"max_gradnorm": 1},
            "stage in .* cannot be 'three'": {"stage": "three"},
            "precision must be bf16, f16 or f32": {"precision": "half"},
            "no group's rule has the setting 'momentum'": {"momentum": 0.9},
            "amsgrad": {"amsgrad": True},
            "did you mean 'weight_decay'": {"groups": [{"weigth_decay": 0}]},
            "'first.bias'.* are in no group": {"groups": [{"params": ["first.weight"]}]},
            "needs a GPU": {"placement": "cuda"},
        }.items():
            with self.refused(pattern):
                optimizer(net(), **settings)
        with self.refused("the model itself"):
            zc.Optimizer(net().parameters())
