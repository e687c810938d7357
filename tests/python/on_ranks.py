"""Runs suites on the ranks of a torchrun job: `torchrun --nproc-per-node 2 on_ranks.py habits_test [-k NAME]`."""

import os
import sys
import unittest
import warnings
from datetime import timedelta

import torch.distributed as dist

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=300))
    warnings.simplefilter("ignore")
    # After a failure on one rank the ranks are out of step, so the first one ends the job.
    result = unittest.main(
        None, exit=False, failfast=not os.environ.get("ZEROCORE_KEEP_GOING"), verbosity=0 if dist.get_rank() else 2
    ).result
    if not result.wasSuccessful() or result.testsRun == 0:
        sys.stderr.flush()
        os._exit(1)
    dist.barrier()
    dist.destroy_process_group()
