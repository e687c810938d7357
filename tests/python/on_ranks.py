"""Runs suites on the ranks of a torchrun job: `torchrun --nproc-per-node 2 on_ranks.py habits_test [-k NAME]`."""

import os
import sys
import traceback
import unittest
from datetime import timedelta
from typing import Any

import torch.distributed as dist


class EndsAtFirstFailure(unittest.TextTestResult):
    """After a failure on one rank the ranks are out of step, so not even `tearDown` may run."""

    def addError(self, test: unittest.TestCase, error: Any) -> None:
        print(f"\n{test} failed:", *traceback.format_exception(*error), sep="\n", file=sys.stderr, flush=True)
        os._exit(1)

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, part: unittest.TestCase, error: Any) -> None:
        if error is not None:
            self.addError(part, error)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=300))
    verbosity = 0 if dist.get_rank() else 2
    runner = unittest.TextTestRunner(verbosity=verbosity, resultclass=EndsAtFirstFailure, warnings="ignore")
    if unittest.main(None, exit=False, testRunner=runner).result.testsRun == 0:
        sys.exit("no case was run")
    dist.barrier()
    dist.destroy_process_group()
