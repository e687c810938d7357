"""Runs examples/run moe as a user would."""

import json
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def losses(*flags: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log.jsonl"
        command = [ROOT / "examples/run", "moe", f"--data={ROOT / 'README.md'}", f"--log={log}", "--precision=f32"]
        subprocess.run([*command, "--steps=40", *flags], check=True, stdout=subprocess.DEVNULL, timeout=300)
        return [json.loads(line)["loss"] for line in log.read_text().splitlines()]


class MixtureOfExperts(unittest.TestCase):
    def test_four_ranks_with_expert_parallelism_have_the_losses_of_one(self) -> None:
        alone = losses("--ranks=1")
        self.assertLess(alone[-1], 0.7 * alone[0])
        for stage in "13":
            with self.subTest(stage=stage):
                differences = [abs(a - b) for a, b in zip(alone, losses(f"--stage={stage}"), strict=True)]
                print(f"At stage {stage} the losses differ by at most {max(differences):.1e}")
                self.assertLess(max(differences), 1e-4)


if __name__ == "__main__":
    unittest.main()
