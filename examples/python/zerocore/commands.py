"""The command `zerocore`."""

import argparse
import signal
import sys
from pathlib import Path

from . import _core


def plan(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "zerocore plan", "%(prog)s (--params N | --model PATH) [FLAG...]", add_help=False, allow_abbrev=False
    )
    if not arguments or {"-h", "--help"} & set(arguments):
        print(parser.format_usage(), Path(__file__).with_name("plan_flags.txt").read_text(), sep="\n", end="")
        return 0
    for flag in _core.plan_flags:
        parser.add_argument(f"--{flag}", dest=flag, default=argparse.SUPPRESS)
    try:
        print(_core.plan(vars(parser.parse_args(arguments))), end="")
    except (ValueError, RuntimeError) as error:
        print("error:", error, file=sys.stderr)
        return 1
    return 0


def main() -> int:
    parser = argparse.ArgumentParser("zerocore", description="Each command has a --help of its own.")
    parser.add_argument(
        "command",
        choices=["convert", "plan"],
        help="convert a checkpoint to or from PyTorch's or DeepSpeed's; or find out whether a model fits",
    )
    if parser.parse_args(sys.argv[1:2]).command == "plan":
        return plan(sys.argv[2:])
    from .convert.cli import main as convert

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Unwinding removes unfinished files.
    return convert(sys.argv[2:], "zerocore convert")
