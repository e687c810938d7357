"""race_test.py PROGRAM: the race of whole training steps, on the CPU with tiny models."""

import sys
import unittest
from pathlib import Path
from unittest import mock

sys.path += [str(Path(__file__).resolve().parents[2] / "bench" / folder) for folder in ["peers", "training"]]
import compare  # noqa: E402

PROGRAM = Path(sys.argv.pop())
TINY = {"vocabulary": 50, "width": 32, "hidden": 48, "layers": 2, "heads": 4, "batch": 2, "length": 12}


def task(llama: bool) -> dict:
    """At this rate one update takes a tenth off the loss, so the contenders agree only if their gradients do."""
    return {"shape": TINY | {"llama": llama, "kv_heads": 2 if llama else 4}, "device": "cpu", "rate": 0.01}


class Race(unittest.TestCase):
    def test_every_contender_trains_the_same_gpt2_and_llama(self) -> None:
        for llama in [False, True]:
            with self.subTest(llama=llama), mock.patch.object(compare, "LOSS_TOLERANCE", 0.003):
                rows = list(compare.compare(PROGRAM, "tiny", task(llama), 1))
                self.assertEqual([list(row.figures) for row in rows], 3 * [compare.PEERS])

    def test_a_peer_that_does_other_work_is_refused(self) -> None:
        real = compare.Contender

        def without_learning(name: str, command: list[str], ranks: int, task: dict) -> compare.Contender:
            return real(name, command, ranks, task if name == "zerocore" else task | {"rate": 0})

        with mock.patch.object(compare, "Contender", without_learning):
            with self.assertRaisesRegex(RuntimeError, "their work differs"):
                list(compare.compare(PROGRAM, "tiny", task(False), 1))


if __name__ == "__main__":
    unittest.main()
