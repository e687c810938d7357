"""What two ranks of FSDP2 and of DeepSpeed write."""

import pickle
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import convert_runs as runs
import torch
from convert_runs import AFTER, Net, adamw, groups_of
from convert_support import TOLERANCE, Converting, LeavesMarker, flip, names_of, peer, train


class FromTwoRanks(Converting):
    @classmethod
    def setUpClass(cls) -> None:
        cls.written = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        done = subprocess.run([sys.executable, runs.__file__, cls.written], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        cls.results = torch.load(cls.written / "results-0.pt")

    def assert_run_continues(self, name: str) -> None:
        resumed = self.resume(self.convert(self.written / name), model := Net(), adamw(groups_of(model)))
        self.assert_weights(resumed, self.results[name]["weights"].items())
        if scale := self.results[name].get("scale"):
            self.assertEqual(resumed["scale"], scale)

    def test_each_run_continues_in_pytorch_after_the_way_back(self) -> None:
        for name, result in self.results.items():
            with self.subTest(name):
                ours, optimizer = self.convert(self.written / name), adamw(groups_of(model := Net()))
                self.assertEqual(peer.read_index(ours)["rules"], ["AdamW"] * 2)
                back = torch.load(self.convert(ours, self.names_flag(names_of(model, optimizer))))
                model.load_state_dict(back["model"])
                optimizer.load_state_dict(back["optimizer"])
                train(model, optimizer, AFTER)
                torch.testing.assert_close(dict(model.named_parameters()), result["weights"], **TOLERANCE)

    @unittest.skipUnless(runs.HAS_DEEPSPEED, "DeepSpeed is not installed")
    def test_deepspeeds_client_state_and_scaler_options_are_listed(self) -> None:
        self.convert(self.written / "stage 2")
        self.assertRegex(self.report, "Left out: .*'args <argparse.Namespace>'")
        self.assertNotIn("module", self.report)
        self.assertIn("zc::DynamicScale({.interval = 2, .hysteresis = 2, .min = 1})", self.report)

    @unittest.skipUnless(runs.HAS_DEEPSPEED, "DeepSpeed is not installed")
    def test_a_flipped_bit_in_deepspeeds_partitions_is_refused(self) -> None:
        for name, key in ("stage 2", "single_partition_of_fp32_groups"), ("stage 3", "fp32_flat_groups"):
            tag = shutil.copytree(self.written / name / "global_step3", next(self.paths))
            file = tag / "zero_pp_rank_1_mp_rank_00_optim_states.pt"
            masters = torch.load(file, weights_only=False)["optimizer_state_dict"][key][-1]
            flip(file, file.read_bytes().index(masters.detach().numpy().tobytes()))
            self.assert_refused(f"{file.name} is damaged: the CRC", tag)

    def test_fsdp2_continues(self) -> None:
        self.assert_run_continues("fsdp2")

    def test_a_distributed_checkpoint_that_lacks_a_file_or_asks_for_code(self) -> None:
        source = shutil.copytree(self.written / "fsdp2", next(self.paths))
        (source / "__1_0.distcp").unlink()
        self.assert_refused("__1_0.distcp", source)
        (source / ".metadata").write_bytes(pickle.dumps(LeavesMarker(self.folder / "marker")))
        self.assert_refused("not a distributed checkpoint's metadata, but <posix.mkdir>", source)

    @unittest.skipUnless(runs.HAS_DEEPSPEED, "DeepSpeed is not installed")
    def test_deepspeed_continues(self) -> None:
        for name in runs.ZERO_RUNS:
            with self.subTest(name):
                self.assert_run_continues(name)

    @unittest.skipUnless(runs.HAS_DEEPSPEED, "DeepSpeed is not installed")
    def test_a_deepspeed_folder_that_is_incomplete_or_asks_for_code(self) -> None:
        tag = shutil.copytree(self.written / "stage 2/global_step3", next(self.paths))
        self.convert(tag)
        self.assert_refused("--in-order does not apply", tag, "--in-order")
        (second := tag / "zero_pp_rank_1_mp_rank_00_optim_states.pt").unlink()
        self.assert_refused("files of 1 ranks, but 2 partitions", tag)
        torch.save(LeavesMarker(self.folder / "marker"), second)
        self.assert_refused("where the file has <posix.mkdir>", tag)
        (tag / "mp_rank_01_model_states.pt").touch()
        self.assert_refused("tensor, pipeline or expert parallelism", tag)
