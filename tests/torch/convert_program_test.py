"""The converter as a program: its command line and its memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from convert_runs import adamw
from convert_support import ROOT, Converting
from torch import nn

EXAMPLES = ROOT / "examples"
# Converts several times, and prints its peak memory after each. Unlike ru_maxrss, VmHWM does not count the parent's.
PEAKS = """
import json, re, sys
sys.path.insert(0, sys.argv[1])
from convert import cli
del sys.path[0]
for arguments in json.loads(sys.argv[2]):
    assert cli.main(arguments) == 0
    print("peak", re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
"""


class AsAProgram(Converting):
    def test_help_needs_no_pytorch(self) -> None:
        output = subprocess.check_output([sys.executable, "-S", EXAMPLES / "convert", "--help"], text=True)
        self.assertIn("SOURCE DESTINATION", output)

    def test_the_documented_command_converts(self) -> None:
        command = [EXAMPLES / "run", "convert", self.saved(self.named_run()), ours := next(self.paths)]
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        self.assertIn("Resume it with zc::AdamW", subprocess.check_output(command, env=environment, text=True))
        self.assert_holds(ours, self.model, self.optimizer)

    def test_bad_input_gives_status_1(self) -> None:
        done = subprocess.run([sys.executable, EXAMPLES / "convert", "--fast"], capture_output=True, text=True)
        self.assertEqual((done.returncode, done.stdout, len(done.stderr.splitlines())), (1, "", 1))

    def peak_megabytes(self, *conversions: list) -> list[float]:
        command = [sys.executable, "-c", PEAKS, EXAMPLES, json.dumps(conversions, default=str)]
        lines = subprocess.check_output(command, text=True).splitlines()
        return [int(line.split()[1]) / 1024 for line in lines if line.startswith("peak")]

    def test_memory_does_not_grow_with_the_model(self) -> None:
        tiny = self.saved_run(model := nn.Linear(2, 2), adamw(model.named_parameters()))
        weight = nn.Parameter(torch.rand(5003, 7001))  # 134 MiB
        weight.grad = weight.detach().flip(0)
        (optimizer := torch.optim.SGD([("w", weight)], momentum=0.5, fused=True)).step()
        source = self.saved(expected := {"model": {"w": weight.detach()}, "optimizer": optimizer.state_dict()})
        dcp.save(expected, checkpoint_id=(distributed := next(self.paths)), no_dist=True)

        ours, back, names = next(self.paths), next(self.paths), self.names_flag({"groups": [["w"]]})
        least, *peaks = self.peak_megabytes(
            [tiny, next(self.paths)], [source, next(self.paths)], [distributed, ours], [ours, back, names]
        )
        self.assertEqual([peak < least + 80 for peak in peaks], [True] * 3, (least, peaks))

        found = torch.load(back, mmap=True)
        self.assertTrue(found["model"]["w"].equal(weight))
        momentum = optimizer.state[weight]["momentum_buffer"]
        self.assertTrue(found["optimizer"]["state"][0]["momentum_buffer"].equal(momentum))
