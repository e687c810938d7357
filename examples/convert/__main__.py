"""Lets `python3 examples/convert` run the package from wherever it lies."""

import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from convert.cli import main

    del sys.path[0]  # or the examples' folder `cuda` would pass for the package that PyTorch looks for
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))  # unwinding removes unfinished files
    sys.exit(main(sys.argv[1:]))
