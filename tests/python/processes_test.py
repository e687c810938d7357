"""What takes processes of its own: signals, the commands, the examples, and other numbers of ranks."""

import json
import os
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
import unittest
from pathlib import Path

import tiny
import torch
import transformers
import zerocore as zc
from support import net
from torch import nn

ROOT = Path(__file__).resolve().parents[2]
STALLS = """
import signal, sys, time, torch, zerocore as zc
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
signal.alarm(300)  # so that a wait which nothing ends fails the test
model = torch.nn.Sequential(torch.nn.Linear(2, 2))
opt = zc.Optimizer(model, stage=3)
opt.barrier()
print("ready", flush=True)
if opt.rank == 2:
    time.sleep(600)
try:
    model(torch.ones(2)).sum().backward()
except BaseException as error:
    print(type(error).__name__, error, flush=True)
    sys.stdin.read()
"""


class InFolder(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def run_here(self, *command: object, status: int = 0) -> str:
        done = subprocess.run(list(map(str, command)), cwd=self.folder, capture_output=True, text=True, timeout=600)
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done.stdout + done.stderr


class Signals(unittest.TestCase):
    def test_ctrl_c_ends_one_ranks_wait_and_a_killed_rank_anothers(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "3"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        ranks = [
            subprocess.Popen([sys.executable, "-c", STALLS], env=os.environ | job | {"RANK": str(n)}, **pipes)
            for n in range(3)
        ]
        for rank in ranks:
            self.addCleanup(rank.communicate)
            self.addCleanup(rank.kill)
        for rank in ranks:
            self.assertIn("ready\n", rank.stdout)
        time.sleep(0.5)
        ranks[0].send_signal(signal.SIGINT)
        self.assertEqual(ranks[0].stdout.readline().strip(), "KeyboardInterrupt")
        ranks[2].kill()
        self.assertRegex(ranks[1].stdout.readline(), "^CommError the connection to rank 2 was lost")


class Installed(InFolder):
    def test_another_pytorch_is_an_import_error(self) -> None:
        output = self.run_here(
            sys.executable, "-c", "import torch; torch.__version__ = '2.99.0'; import zerocore", status=1
        )
        self.assertIn(f"ImportError: zerocore was built for PyTorch {torch.__version__}, but this is 2.99.0", output)

    def test_the_sdist_holds_all_that_the_build_reads(self) -> None:
        package = ROOT / "examples/python"
        script = (
            f"import os, setuptools.build_meta as b; os.chdir({str(package)!r}); b.build_sdist({str(self.folder)!r})"
        )
        self.run_here(sys.executable, "-c", script)
        with tarfile.open(next(self.folder.glob("*.tar.gz"))) as archive:
            archive.extractall(self.folder, filter="data")
        source = self.folder / f"zerocore-{zc.__version__}" / "source"
        self.run_here(
            "cmake",
            "-S",
            source,
            "-B",
            "build",
            "-G",
            "Ninja",
            "-DBUILD_TESTING=OFF",
            "-DZEROCORE_INSTALL=OFF",
            "-DZEROCORE_PYTHON_SUFFIX=.so",
        )
        self.run_here("ninja", "-C", "build", "-n", "python_module")
        self.run_here("diff", "-r", ROOT / "include", source / "include")

    def test_the_commands(self) -> None:
        self.assertRegex(
            self.run_here("zerocore", "plan", "--params", "7.5e9", "--ranks=64"), r"\n3 +Fp32Master +cuda +1.88 "
        )
        reference = net()
        adamw = torch.optim.AdamW(reference.named_parameters())
        reference(torch.ones(1, 8)).backward()
        adamw.step()
        torch.save({"model": reference.state_dict(), "optimizer": adamw.state_dict()}, self.folder / "run.pt")
        self.run_here("zerocore", "convert", "run.pt", "converted")
        (opt := zc.Optimizer(net(1))).load(self.folder / "converted")
        self.assertTrue(
            torch.equal(opt.read_moment("last.weight", "exp_avg"), adamw.state[reference.last.weight]["exp_avg"])
        )

    def test_checkpoints_pass_to_cpp_and_back(self) -> None:
        def model() -> nn.Module:
            return nn.ParameterDict(
                {"base": nn.Parameter(torch.zeros(300), False), "adapter": nn.Parameter(torch.ones(2))}
            )

        settings = {"rule": "sgd", "lr": 0.25, "precision": "f32"}
        zc.Optimizer(model(), **settings).save(self.folder / "python", user_data={"step": 7})
        self.assertEqual(
            json.loads((self.folder / "python/zerocore.index.json").read_text())["parameters"]["base"]["runs"], []
        )
        listed = [
            {"name": name, "shape": list(p.shape), "group": 0, "trainable": p.requires_grad, "aliases": []}
            for name, p in model().items()
        ]
        task = {
            "rule": "Sgd",
            "ranks": 2,
            "groups": 1,
            "interval": 9,
            "parameters": listed,
            "steps": [{"adapter": [1, 2]}],
            "load": "python",
            "save": "cpp",
        }
        subprocess.run(
            [os.environ["ZEROCORE_RESUME"]],
            input=json.dumps(task),
            text=True,
            cwd=self.folder,
            check=True,
            stdout=subprocess.DEVNULL,
        )
        opt = zc.Optimizer(model(), **settings)
        self.assertEqual(
            [opt.load(self.folder / "cpp").user_data, opt.read("adapter").tolist()], [{"step": 7}, [0.75, 0.5]]
        )


class Examples(InFolder):
    def setUp(self) -> None:
        super().setUp()
        tiny.model("llama").save_pretrained(self.folder / "base")
        tiny.tokenizer().save_pretrained(self.folder / "base")
        (self.folder / "text").write_text("5 6 7 8 " * 400)

    def assert_it_has_learnt(self, folder: Path) -> None:
        tokens = torch.tensor([[5, 6, 7, 8] * 8])
        losses = [
            transformers.AutoModelForCausalLM.from_pretrained(each)(tokens, labels=tokens).loss
            for each in (self.folder / "base", folder)
        ]
        self.assertLess(losses[1], losses[0] - 0.02)

    def test_the_plain_loop(self) -> None:
        output = self.run_here(
            ROOT / "examples/run",
            "python",
            "--model=base",
            "--data=text",
            "--steps=10",
            "--rate=0.01",
            "--out=tuned",
            "--checkpoint=saved",
        )
        self.assertIn("10/10", output)
        self.assert_it_has_learnt(self.folder / "tuned")

    def test_the_trainer_and_its_checkpoint_on_one_rank(self) -> None:
        self.run_here(ROOT / "examples/run", "trainer", "--model=base", "--data=text", "--out=run")
        self.assert_it_has_learnt(self.folder / "run/model")
        import peft
        from zerocore.hf import Trainer

        model = peft.get_peft_model(tiny.model("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))
        args = transformers.TrainingArguments(
            self.folder / "alone",
            use_cpu=True,
            max_steps=20,
            per_device_train_batch_size=4,
            learning_rate=2e-3,
            warmup_steps=2,
            disable_tqdm=True,
            save_strategy="no",
        )
        row = torch.tensor([5, 6, 7, 8] * 16)
        trainer = Trainer(
            model,
            args,
            train_dataset=[{"input_ids": row, "labels": row}] * 25,
            zerocore=ROOT / "examples/trainer/ds_config.json",
        )
        trainer.train(resume_from_checkpoint=str(self.folder / "run/checkpoint-10"))
        on_two_ranks = peft.PeftModel.from_pretrained(tiny.model("llama"), self.folder / "run/adapter")
        torch.testing.assert_close(model.state_dict(), on_two_ranks.state_dict(), atol=1e-5, rtol=0)


if __name__ == "__main__":
    unittest.main()
