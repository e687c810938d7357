"""Runs examples/run plan as a user would."""

import json
import re
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

RUN = Path(__file__).resolve().parents[2] / "examples" / "run"


def plan(*flags: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([RUN, "plan", *flags], capture_output=True, encoding="utf-8", timeout=60)


def rows(output: str) -> dict[tuple[str, ...], list[str]]:
    """State, GPU, host, sent, fits, disk, step and bound, by stage, storage and placement."""
    table = [re.split(r" {2,}", line) for line in output.splitlines() if re.match(r"\d  ", line)]
    return {tuple(row[:3]): row[3:] for row in table}


class Planner(unittest.TestCase):
    def test_it_gives_the_figures_of_the_zero_paper(self) -> None:
        table = rows(plan("--params", "7.5e9", "--ranks", "64", "--precision", "f16", "--gpu-gb", "32").stdout)
        stages = [table[stage, "Fp32Master", "cuda"] for stage in "0123"]
        self.assertEqual([row[0] for row in stages], ["120", "31.4", "16.6", "1.88"])
        self.assertEqual([row[3] for row in stages], ["29.5", "29.5", "29.5", "44.3"])
        self.assertEqual([stages[0][4], stages[2][4]], ["no", "yes"])

    def test_four_bits_and_their_scales_take_the_place_of_sixteen(self) -> None:
        flags = ["--params=7.5e9", "--ranks=64", "--gradient-bits=4", "--weight-bits=4"]
        sent = float(rows(plan(*flags).stdout)["2", "SplitMaster", "cuda"][3])
        self.assertAlmostEqual(sent, 29.5 * 4.25 / 16, delta=0.05)

    def test_a_trillion_parameters_take_14_bytes_each(self) -> None:
        self.assertEqual(rows(plan("--params=1e12", "--ranks=1024").stdout)["3", "SplitMaster", "cuda"][0], "13.7")

    def test_it_reads_a_safetensors_file_and_groups_layers(self) -> None:
        names = ["embed.weight", "h.0.a", "h.0.b", "h.1.a", "h.1.b"]
        size = 1000 * 1024 * 2
        header = {
            name: {"dtype": "BF16", "shape": [1000, 1024], "data_offsets": [i * size, (i + 1) * size]}
            for i, name in enumerate(names)
        }
        encoded = json.dumps(header).encode()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "my model.safetensors"
            path.write_bytes(struct.pack("<Q", len(encoded)) + encoded + bytes(size * len(names)))
            output = plan("--model", str(path)).stdout
        self.assertIn("5120000 parameters in 3 units", output)
        self.assertEqual(rows(output)["0", "Fp32Master", "cuda"][0], "0.082")

    def test_it_says_what_bounds_a_step_and_names_the_best_settings(self) -> None:
        flags = ["--model=llama3-70b", "--ranks=1", "--gpu-gb=60", "--host-gb=512"]
        self.assertIn("nothing fits", plan(*flags).stdout)
        output = plan(*flags, "--disk-gb=2000").stdout
        self.assertEqual(rows(output)["3", "SplitMaster", "cpu"][4], "no")
        self.assertEqual(rows(output)["3", "SplitMaster", "disk"][4:6], ["yes", "988"])
        self.assertRegex(output, r"stage 3, placement disk, resident_bytes 5\d\d GB.*\n.*bound by disk")

    def test_a_bad_flag_is_one_line(self) -> None:
        for flags, cause in [
            (["--params", "7B"], "--params must be a number"),
            (["--params", "1e9", "--ranks", "0"], "--ranks must be"),
            (["--params", "1e9", "--weight-bits", "2"], "--weight-bits must be 0, 4 or 8"),
            (["--ranks", "4"], "either --params or --model"),
            (["--model", "absent.safetensors"], "absent.safetensors"),
            (["--params", "1e9", "--gpu", "80"], "'--gpu' is not a flag"),
        ]:
            with self.subTest(flags=flags):
                result = plan(*flags)
                self.assertEqual(result.returncode, 1)
                self.assertRegex(result.stderr, rf"\Aerror: [^\n]*{cause}[^\n]*\n\Z")


if __name__ == "__main__":
    unittest.main()
