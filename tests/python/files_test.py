"""Checkpoints, and weights in Hugging Face's files."""

import json
import re
from pathlib import Path

import peft
import tiny
import torch
import torch.distributed as dist
import zerocore as zc
from safetensors.torch import load_file, save_file
from support import Case, net, optimizer, train
from torch import nn


def with_lora(seed: int = 0) -> peft.PeftModel:
    return peft.get_peft_model(
        tiny.model("llama", seed), peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    )


def peak_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


class Checkpoints(Case):
    def test_the_newest_resumes_to_the_same_bits_with_its_user_data(self) -> None:
        opt = optimizer(model := net(), 3, precision="bf16")
        self.assertIsNone(opt.load_newest(self.folder))
        for step, data in enumerate([b"7", {1: (2, 3)}, None, {"step": 7, "rank": self.rank}]):
            train(model, opt, range(step, step + 1))
            opt.param_groups[0]["lr"] = 0.003
            opt.save(self.folder / str(step), user_data=data, in_background=step == 1).wait()
            self.assertEqual(zc.read_user_data(self.folder / str(step), self.rank), data)
        opt.keep_last_checkpoints(self.folder, 1)
        resumed = optimizer(other := net(1), 1, precision="bf16")
        found = resumed.load_newest(self.folder)
        self.assertEqual([found.folder.name, found.user_data, resumed.param_groups[0]["lr"]], ["3", data, 0.003])
        train(model, opt, range(4, 6))
        train(other, resumed, range(4, 6))
        for name, _ in model.named_parameters():
            self.assertTrue(torch.equal(opt.read(name), resumed.read(name)), name)

    def test_under_lora_the_base_is_named_by_checksum_and_another_is_refused(self) -> None:
        opt = optimizer(model := with_lora(), 3, precision="bf16")
        model(**tiny.batch("llama")).loss.backward()
        opt.step()
        opt.save(self.folder)
        held = {key for file in self.folder.glob("*.safetensors") for key in load_file(file) if "/" in key}
        self.assertEqual(len(held), 3 * len(opt.rules))
        for stage, precision in ((0, "bf16"), (3, "f32")):
            resumed = optimizer(with_lora(), stage, precision=precision)
            resumed.load(self.folder)
            for name in opt.rules:
                self.assertTrue(torch.equal(opt.read(name), resumed.read(name)), name)
        with torch.no_grad():
            (other := with_lora()).base_model.model.model.norm.weight[31] = 2
        with self.refused("'base_model.model.model.norm.weight' has another checksum", zc.CheckpointError):
            optimizer(other, precision="bf16").load(self.folder)

    def test_a_frozen_weight_that_was_written_is_saved(self) -> None:
        opt, name = optimizer(with_lora()), "base_model.model.model.norm.weight"
        opt.write(name, torch.full([32], 3.0))
        for _ in range(2):
            opt.save(self.folder)
            (opt := optimizer(with_lora())).load(self.folder)
            self.assertEqual(opt.read(name).unique().tolist(), [3])


class Pretrained(Case):
    def test_weights_pass_through_meta_and_back_under_transformers_own_keys(self) -> None:
        for kind in ("llama", "mixtral", "vit", "t5", "bert"):
            expected, theirs, ours = tiny.model(kind).eval(), self.folder / kind, self.folder / f"our {kind}"
            expected.save_pretrained(theirs, max_shard_size="40KB")
            dist.barrier()
            with torch.device("meta"):
                model = tiny.model(kind).eval()
            opt = optimizer(model, 3, weights=theirs)
            torch.testing.assert_close(model(**tiny.batch(kind)).logits, expected(**tiny.batch(kind)).logits)
            for most in (30_000, 10**9):
                opt.save_pretrained(ours, max_file_bytes=most)
                keys = [
                    sorted(key for file in each.glob("*.safetensors") for key in load_file(file))
                    for each in (ours, theirs)
                ]
                self.assertEqual(*keys)
                torch.testing.assert_close(
                    type(model).from_pretrained(ours).state_dict(), expected.state_dict(), atol=0, rtol=0
                )
                dist.barrier()

    def test_peft_loads_the_adapter(self) -> None:
        opt = optimizer(model := with_lora(), 3)
        model(**tiny.batch("llama")).loss.backward()
        opt.step()
        opt.save_pretrained(self.folder)
        loaded = peft.PeftModel.from_pretrained(tiny.model("llama"), self.folder)
        self.assert_masters(opt, loaded, 0)
        (other := optimizer(with_lora(), 2)).import_weights(self.folder)
        self.assert_masters(other, loaded, 0)

    def test_generation_at_every_stage_with_lengths_that_differ(self) -> None:
        prompt = {
            "input_ids": torch.tensor([[5, 6 + self.rank]]),
            "min_new_tokens": 3 + 4 * self.rank,
            "max_new_tokens": 3 + 4 * self.rank,
        }
        for stage in (0, 3):
            expected = (model := tiny.model("llama")).generate(**prompt)
            opt = optimizer(model, stage)
            self.assertEqual(model.generate(**prompt).tolist(), expected.tolist())
            opt.barrier()

    def test_a_model_on_meta_is_refused_until_it_has_values(self) -> None:
        with torch.device("meta"):
            model = net()
        opt = optimizer(model, 3)
        with self.refused("'first.weight'.* have no values yet"):
            model(torch.ones(1, 8))
        if self.rank == 0:
            save_file(
                {k: v for k, v in net().state_dict().items() if k != "last.bias"}, self.folder / "model.safetensors"
            )
        dist.barrier()
        with self.refused("It lacks 'last.bias'", zc.CheckpointError):
            opt.import_weights(self.folder)
        self.assertEqual(opt.import_weights(self.folder, allow_missing=True), ["last.bias"])
        opt.write("last.bias", net().last.bias)
        torch.testing.assert_close(model(torch.ones(1, 8)), net()(torch.ones(1, 8)))

    def test_a_ranks_peak_stays_under_its_share_plus_two_layers(self) -> None:
        count, layer_bytes = 12, 4 * 2048 * 2048
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(count))).requires_grad_(False)
        if self.rank == 0:
            for number in range(count):
                save_file({f"{number}.weight": 2 * torch.eye(2048)}, self.folder / f"{number}.safetensors")
            index = {"weight_map": {f"{number}.weight": f"{number}.safetensors" for number in range(count)}}
            (self.folder / "model.safetensors.index.json").write_text(json.dumps(index))
        dist.barrier()
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
        before = peak_bytes()
        optimizer(model, 3, weights=self.folder)
        self.assertEqual(model(torch.ones(2048)).unique().tolist(), [2**count])
        self.assertLess(peak_bytes() - before, (count / 2 + 2) * layer_bytes)
