"""Runs examples/run as a user would. CTest sets ZEROCORE_EXAMPLE_PROGRAMS, so that nothing is built twice."""

import json
import math
import os
import pty
import random
import re
import signal
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

RUN = Path(__file__).resolve().parents[2] / "examples" / "run"


def text_beyond_bigrams(size: int) -> bytes:
    """Words aXb and cXd at random. The previous byte alone leaves 2/3 ln 2 nats a byte; the last two, 1/3 ln 2."""
    return b"".join(random.Random(0).choices([b"aXb", b"cXd"], k=size // 3))


BIGRAM_ENTROPY = 2 / 3 * math.log(2)
TRUE_ENTROPY = 1 / 3 * math.log(2)


class GptExample(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        (self.folder / "my text.txt").write_bytes(text_beyond_bigrams(30_000))

    def run_example(self, *flags: str, **options: object) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [RUN, *flags], cwd=self.folder, capture_output=True, encoding="utf-8", timeout=300, **options
        )

    def train(self, *flags: str, errors: str = "") -> tuple[str, list[dict]]:
        result = self.run_example("--log", "the log.jsonl", "--sample=0", *flags)
        self.assertEqual((result.returncode, result.stderr), (0, errors))
        lines = (self.folder / "the log.jsonl").read_text().splitlines()
        return result.stdout, [json.loads(line) for line in lines]

    def assert_refused(self, flags: list[str], cause: str) -> None:
        with self.subTest(flags=flags):
            result = self.run_example(*flags)
            self.assertEqual(result.returncode, 1)
            self.assertRegex(result.stderr, rf"\Aerror: [^\n]*{cause}[^\n]*\n\Z")

    def test_8_bit_moments_learn_as_well_and_a_trace_shows_both_ranks(self) -> None:
        flags = ["--data", "my text.txt", "--steps=40", "--moments=compact", "--trace", "a trace.json"]
        self.assertTrue(0.9 * TRUE_ENTROPY < self.train(*flags)[1][-1]["loss"] < 0.7 * BIGRAM_ENTROPY)
        events = json.loads((self.folder / "a trace.json").read_text())["traceEvents"]
        seen = {(event["pid"], event["cat"]) for event in events if event["ph"] == "X"}
        self.assertEqual(seen, {(rank, what) for rank in (0, 1) for what in ("gather", "reduce", "update", "step")})

    def test_muon_learns_as_well_and_both_ranks_orthogonalise(self) -> None:
        flags = ["--data", "my text.txt", "--steps=40", "--optimizer=muon", "--trace", "a trace.json"]
        self.assertTrue(0.9 * TRUE_ENTROPY < self.train(*flags)[1][-1]["loss"] < 0.7 * BIGRAM_ENTROPY)
        events = json.loads((self.folder / "a trace.json").read_text())["traceEvents"]
        self.assertEqual({event["pid"] for event in events if event.get("cat") == "transform"}, {0, 1})
        self.assert_refused(["--optimizer=sgd"], "--optimizer must be adamw, muon, ")
        self.assert_refused(["--weight-bits=2"], "--weight-bits must be 8, 4 or 0")

    def test_each_precision_learns_more_than_bigrams(self) -> None:
        for precision in ["bf16", "f16", "f32"]:
            with self.subTest(precision=precision):
                output, log = self.train("--data", "my text.txt", "--precision", precision, "--steps=40", "--sample=30")
                self.assertEqual([line["step"] for line in log], list(range(1, 41)))
                self.assertTrue(0.9 * TRUE_ENTROPY < log[-1]["loss"] < 0.7 * BIGRAM_ENTROPY, log[-1])
                self.assertAlmostEqual(float(re.search(r"bigram entropy is (\d\.\d+)", output)[1]), BIGRAM_ENTROPY, 2)
                self.assertRegex(output, r"(aXb|cXd){3}")
                for line in log:
                    self.assertIs(line["applied"], line["grad_norm"] is not None)
                    self.assertEqual(line["loss_scale"] > 1, precision == "f16")

    def test_a_deepspeed_file_sets_the_stage_the_batch_and_the_schedule(self) -> None:
        settings = {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": 2,
            "bf16": {"enabled": "auto"},
            "zero_optimization": {"stage": 1, "reduce_bucket_size": 2e8},
            "optimizer": {"type": "AdamW", "params": {"lr": 0.004}},
            "scheduler": {
                "type": "WarmupDecayLR",
                "params": {"warmup_max_lr": 0.004, "warmup_num_steps": 5, "total_num_steps": "auto"},
            },
        }
        (self.folder / "ds config.json").write_text(json.dumps(settings, indent=2), "utf-8-sig", newline="\r\n")
        output, log = self.train("--data", "my text.txt", "--config", "ds config.json", "--steps=40")
        self.assertRegex(output, r"(?s)in bf16.*at stage 1.*reduce_bucket_size")
        self.assertAlmostEqual(max(line["learning_rate"] for line in log), 0.004)
        self.assertLess(log[-1]["learning_rate"], 0.0003)
        self.assertLess(log[-1]["loss"], 0.7 * BIGRAM_ENTROPY)

        self.assert_refused(["--config", "ds config.json", "--stage=2"], "another stage than --stage")
        self.assert_refused(["--config", "absent.json"], "absent.json.* cannot be read")
        (self.folder / "typo.json").write_text('{"train_batch_size": 8, "gradient_cliping": 1}')
        self.assertIn("gradient_clipping", self.run_example("--config", "typo.json").stderr)

    def test_stages_train_alike_and_each_needs_less_memory(self) -> None:
        runs = [self.train("--ranks=3", "--steps=3", "--precision=f32", f"--stage={stage}") for stage in range(4)]
        for _, log in runs[1:]:
            for line, unsharded in zip(log, runs[0][1], strict=True):
                self.assertAlmostEqual(line["loss"], unsharded["loss"], 4)
                self.assertAlmostEqual(line["grad_norm"] / unsharded["grad_norm"], 1, 4)
        memory = [re.search(r"([\d.]+) MB per rank.* ([\d.]+) MB unsharded", output) for output, _ in runs]
        per_rank = [float(match[1]) for match in memory]
        self.assertEqual(per_rank, sorted(set(per_rank), reverse=True))
        self.assertAlmostEqual(per_rank[3] * 3 / float(memory[3][2]), 1, delta=0.05)

    def test_any_bytes_train_and_none_reaches_the_output_raw(self) -> None:
        (self.folder / "données").write_bytes(bytes(range(0, 256, 4)) + b"\x1b")
        output, log = self.train("--data", "données", "--ranks", "1", "--steps", "1", "--sample", "200")
        self.assertTrue(log[0]["applied"])
        self.assertIn("\ufffd", output)
        self.assertNotRegex(output, r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

    def test_a_terminal_is_recognised_through_mpiexec(self) -> None:
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        self.addCleanup(os.close, terminal)
        flags = ["--ranks=1", "--steps=1", "--sample=0"]
        subprocess.run([RUN, *flags], stdout=terminal, env=os.environ | {"TERM": "xterm"}, check=True, timeout=300)
        os.write(terminal, b"\0")
        shown = b""
        while not shown.endswith(b"\0"):
            shown += os.read(screen, 4096)
        self.assertRegex(shown, rb"\x1b\[\?7l +1/1 .*\x1b\[\?7h")

    def interrupt(self, number: int, *flags: str) -> int:
        """Signals the run's process group, as a terminal does, once it has logged a step. Returns the step saved."""
        log = self.folder / "the log.jsonl"
        size = log.stat().st_size if log.exists() else 0
        command = [RUN, "--log", log, *flags]
        with subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, start_new_session=True) as run:
            while run.poll() is None and not (log.exists() and log.stat().st_size > size):
                time.sleep(0.005)
            os.killpg(run.pid, number)
            output = run.communicate(timeout=300)[0]
        self.assertEqual(run.returncode, -number if number == signal.SIGKILL else 128 + number)
        return int(re.search(rb"Saved step (\d+)", output)[1])

    def test_a_signal_saves_and_other_ranks_resume(self) -> None:
        saved = 0
        for number, flags in [
            (signal.SIGINT, ["--steps=99999"]),
            (signal.SIGTERM, ["--ranks=3"]),
            (signal.SIGKILL, []),
        ]:
            before, saved = saved, self.interrupt(number, "--checkpoint", "my run", *flags)
            self.assertGreater(saved, before)
        _, log = self.train("--checkpoint=my run", "--ranks=1", "--stage=0", f"--steps={saved + 1}")
        self.assertEqual([line["step"] for line in log], list(range(1, saved + 2)))
        self.assertEqual(set(os.listdir(self.folder / "my run")), {f"step-{saved}", f"step-{saved + 1}"})

    def test_a_run_that_lost_its_last_checkpoint_repeats_itself_exactly(self) -> None:
        flags = ["--checkpoint", "run", "--steps=20", "--precision=f16"]
        _, unbroken = self.train(*flags)
        (self.folder / "run/step-20/zerocore.index.json").unlink()
        skipped = 'Skipped a checkpoint: "run/step-20" has lost its zerocore.index.json\n'
        output, resumed = self.train(*flags, errors=skipped)
        self.assertIn("after step 18", output)
        self.assertEqual(resumed, unbroken)
        self.assertIn("No steps are left", self.train(*flags)[0])

    def test_a_checkpoint_folder_that_cannot_be_made_is_one_line(self) -> None:
        self.assert_refused(["--checkpoint", "my text.txt"], "my text.txt")

    def test_bad_data_is_one_line(self) -> None:
        (self.folder / "short").write_bytes(b"x" * 64)
        self.assert_refused(["--data", "no such file", "--ranks=3"], "'no such file': No such file")
        self.assert_refused(["--data", "short"], "'short' is too short.* 65")
        self.assert_refused(["--data", "."], "not a file")

    def test_bad_flags_are_one_line(self) -> None:
        self.assert_refused(["--stage", "4"], "--stage .* 0 to 3, not '4'")
        self.assert_refused(["--steps", "1e3"], "--steps .* not '1e3'")
        self.assert_refused(["--precision", "f8"], "--precision .* not 'f8'")
        self.assert_refused(["--stpes", "1"], "'--stpes' is not a flag")
        self.assert_refused(["--ranks", "0"], "--ranks .* not '0'")
        self.assert_refused(["--ranks"], "--ranks")
        self.assert_refused(["train"], "no example called 'train'")

    def test_the_log_never_overwrites_the_data(self) -> None:
        self.assert_refused(["--data", "my text.txt", "--log", "./my text.txt"], "would overwrite")
        self.assertEqual((self.folder / "my text.txt").stat().st_size, 30_000)

    def test_a_failure_on_one_rank_ends_them_all(self) -> None:
        self.assert_refused(["--log", "/dev/full", "--steps", "1000000"], "cannot write the log .*No space left")

    def test_a_rank_that_is_killed_is_reported(self) -> None:
        program = self.folder / "gpt" / "gpt"
        program.parent.mkdir()
        program.write_text('#!/bin/sh\n[ "$PMIX_RANK" = 1 ] && kill -KILL $$\nexec sleep 200\n')
        program.chmod(0o755)
        result = self.run_example(env=os.environ | {"ZEROCORE_EXAMPLE_PROGRAMS": str(self.folder)})
        self.assertNotEqual(result.returncode, 0)
        self.assertEqual(result.stderr, "error: rank 1 was killed by SIGKILL\n")

    def test_help_needs_no_build(self) -> None:
        builds = self.folder / "builds"
        result = self.run_example("--help", env={"PATH": os.environ["PATH"], "ZEROCORE_BUILD_DIR": str(builds)})
        self.assertEqual(result.returncode, 0)
        for flag in ["--data", "--ranks", "--stage", "--precision", "--steps", "--log", "--sample", "--checkpoint"]:
            self.assertIn(flag, result.stdout)
        self.assertFalse(builds.exists())


if __name__ == "__main__":
    unittest.main()
