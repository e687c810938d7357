"""Runs examples/run gpt2 on a tiny random model, against transformers. CTest names a class, and the programs."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples" / "gpt2"))
import parity  # noqa: E402
import prepare  # noqa: E402

TEXT = "".join(f"{n} squared is {n * n}, naïvely.\n" for n in range(40))


class Gpt2Example(unittest.TestCase):
    ranks = parity.RANKS

    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.model, self.data, self.out = (self.folder / name for name in ["my model", "my text.txt", "the result"])
        vocabulary = {token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
        GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(self.model)
        torch.manual_seed(1)
        shape = {"vocab_size": 257, "n_positions": 32, "n_embd": 24, "n_layer": 2, "n_head": 3}
        config = GPT2Config(**shape, bos_token_id=256, eos_token_id=256, initializer_range=0.2)
        GPT2LMHeadModel(config).save_pretrained(self.model)
        self.data.write_text(TEXT, "utf-8")
        self.flags = ["--model", str(self.model), "--data", str(self.data), "--length=16", "--rate=0.003"]

    def prepare(self, *flags: str) -> bytes:
        return Path(prepare.prepare(self.folder, [*self.flags, *flags])["tokens"]).read_bytes()

    def assert_trains_as_pytorch(self, *flags: str) -> None:
        log = parity.train_with_zerocore([*self.flags, *flags, "--out", str(self.out)], "f32", self.ranks)
        rates = [line["learning_rate"] for line in log]
        losses, expected = parity.train_with_pytorch([*self.flags, *flags], rates, self.ranks)
        torch.testing.assert_close([line["loss"] for line in log], losses, rtol=0, atol=1e-4)
        tokens = torch.arange(30).view(2, 15)
        loaded = AutoModelForCausalLM.from_pretrained(self.out)
        torch.testing.assert_close(loaded(tokens).logits, expected(tokens).logits, rtol=0, atol=1e-3)

    def test_bf16_learns_and_then_writes(self) -> None:
        log = self.folder / "log"
        command = [parity.RUN, "gpt2", *self.flags, "--stage=2", "--steps=30", "--sample=20", "--log", log]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=500)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        losses = [json.loads(line)["loss"] for line in log.read_text().splitlines()]
        self.assertLess(losses[-1], 0.8 * losses[0])
        self.assertRegex(result.stdout, r"It writes:\n  \| ")


class OnCpus(Gpt2Example):
    def test_fine_tuning_matches_pytorch_and_transformers_loads_the_result(self) -> None:
        self.assert_trains_as_pytorch()

    def test_adapters_match_peft_on_weights_that_are_named_as_the_original_model_names_them(self) -> None:
        file = self.model / "model.safetensors"
        tensors = {name.removeprefix("transformer."): tensor.clone() for name, tensor in load_file(file).items()}
        save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 32, 32).tril()}, file, {"format": "pt"})
        self.assert_trains_as_pytorch("--lora=2")

    def test_a_run_resumes_from_its_checkpoint(self) -> None:
        log = self.folder / "log"
        for steps in [2, 3]:
            flags = [f"--steps={steps}", "--sample=0", "--log", log, "--checkpoint", self.folder / "saves"]
            result = subprocess.run([parity.RUN, "gpt2", *self.flags, *flags], capture_output=True, text=True)
            self.assertEqual((result.returncode, result.stderr), (0, ""))
        self.assertRegex(result.stdout, "Resumed +after step 2")
        self.assertEqual([json.loads(line)["step"] for line in log.read_text().splitlines()], [1, 2, 3])

    def test_text_gives_the_same_tokens_however_it_was_saved(self) -> None:
        expected = self.prepare()
        for encoding, newline, flags in [
            ("utf-8", "\r", []),
            ("utf-8-sig", "\r\n", []),
            ("utf-16", "\r\n", ["--encoding=utf-16"]),
            ("cp1252", "\r\n", ["--encoding=cp1252"]),
        ]:
            with self.subTest(encoding):
                self.data.write_text(TEXT, encoding, newline=newline)
                self.assertEqual(self.prepare(*flags), expected)

    def test_bad_input_is_refused_with_its_cause(self) -> None:
        (self.folder / "empty").touch()
        (self.folder / "latin").write_text(TEXT, "latin-1")
        (self.folder / "wide").write_text(TEXT, "utf-16")
        untied = shutil.copytree(self.model, self.folder / "untied")
        GPT2Config.from_pretrained(untied, tie_word_embeddings=False).save_pretrained(untied)
        for flags, cause in [
            (["--lora=0"], "--lora: must be a whole number from 1"),
            (["--placement=auto"], "--placement needs --device cuda"),
            (["--device=tpu"], "--device: invalid choice"),
            (["--rate=nan"], "--rate must be positive"),
            (["--length=33"], "only 32 positions"),
            (["--out", self.model], "must be a new or empty folder"),
            (["--data", self.folder / "absent"], "absent"),
            (["--data", self.folder / "empty"], "too short"),
            (["--data", self.folder / "latin"], "byte 0xef in position 18"),
            (["--data", self.folder / "wide"], "give its --encoding, such as utf-16"),
            (["--encoding=utf-9"], "unknown encoding: utf-9"),
            (["--model", untied], "tie_word_embeddings is False"),
        ]:
            with self.subTest(cause), self.assertRaisesRegex((OSError, ValueError), re.escape(cause)):
                self.prepare(*map(str, flags))


class OnGpus(Gpt2Example):
    def setUp(self) -> None:
        super().setUp()
        self.flags.append("--device=cuda")
        self.ranks = torch.cuda.device_count()

    def test_cuda_placement_matches_pytorch(self) -> None:
        self.assert_trains_as_pytorch("--placement=cuda")

    def test_cpu_placement_matches_pytorch(self) -> None:
        self.assert_trains_as_pytorch("--placement=cpu")

    def test_auto_placement_matches_pytorch(self) -> None:
        self.assert_trains_as_pytorch("--placement=auto")


if __name__ == "__main__":
    unittest.main()
