"""Runs examples/run cuda where it finds no GPU. CTest sets ZEROCORE_EXAMPLE_PROGRAMS, so that nothing is built twice."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

from gpt_run_test import BIGRAM_ENTROPY, RUN, text_beyond_bigrams


class CudaExample(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        (self.folder / "text").write_bytes(text_beyond_bigrams(3000))
        (self.folder / "nvidia-smi").write_text("#!/bin/sh\nexit 1\n")
        (self.folder / "nvidia-smi").chmod(0o755)

    def run_example(self, *flags: str) -> subprocess.CompletedProcess[str]:
        environment = os.environ | {"PATH": f"{self.folder}:{os.environ['PATH']}"}
        command = [RUN, "cuda", "--data=text", *flags]
        return subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=300)

    def test_it_learns_more_than_bigrams_on_the_stand_in_and_says_where_it_runs(self) -> None:
        result = self.run_example("--steps=60", "--log=log")
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        self.assertIn("stand-in", result.stdout)
        self.assertLess(json.loads((self.folder / "log").read_text().splitlines()[-1])["loss"], 0.8 * BIGRAM_ENTROPY)

    def test_a_failure_on_one_rank_ends_them_all(self) -> None:
        result = self.run_example("--log=/dev/full")
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stderr, r"\Aerror: cannot write the log [^\n]*\n\Z")


if __name__ == "__main__":
    unittest.main()
