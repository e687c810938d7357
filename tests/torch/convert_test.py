"""Runs every convert_*_test.py in one process: convert_test.py [TORCH_RESUME] [FLAG...].

Without the program TORCH_RESUME, a test is skipped where it would resume a run in zerocore.
"""

import os
import sys
import unittest
from pathlib import Path

import torch
from convert_support import Converting


def load_tests(loader: unittest.TestLoader, *_: object) -> unittest.TestSuite:
    return loader.discover(str(Path(__file__).parent), "convert_*_test.py")


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ.update(HF_HUB_OFFLINE="1", DS_ACCELERATOR="cpu")
    if sys.argv[1:] and not sys.argv[1].startswith("-"):
        Converting.program = sys.argv.pop(1)
    unittest.main(buffer=True)
