"""The command line. It imports PyTorch only once there is something to convert."""

import argparse
import sys
import warnings
from pathlib import Path
from typing import NoReturn

from .errors import Refusal, reading
from .options import Options

DESCRIPTION = """Converts a torch.optim state, a PyTorch distributed checkpoint or a DeepSpeed ZeRO folder into a
zerocore checkpoint, or a zerocore checkpoint into a file for torch.load or another version of the format. It streams
the tensors, and runs no pickled code. See docs/converting.md."""
RULES = ["AdamW", "Adam", "Sgd", "Lion", "Lamb", "Muon"]
LOSSES = ["rules", "lineage", "seed", "later_rows", "extra_state"]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}; see --help")


def losses(text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in LOSSES]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(LOSSES)}")
    return text.split(",")


def parse(arguments: list[str], command: str) -> Options:
    parser = Parser(command, "%(prog)s SOURCE DESTINATION [FLAG...]", DESCRIPTION, allow_abbrev=False)
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE", help="a file or a folder; its kind is detected")
    add("destination", type=Path, metavar="DESTINATION", help="the folder or file to make; it must not exist")
    add("--names", type=Path, metavar="FILE", help="JSON that names each group's parameters, tied weights and buffers")
    add("--in-order", action="store_true", help="each group lists its parameters in the order of the model")
    add("--weights", type=Path, metavar="PATH", help="the model's weights, if they are not in SOURCE")
    add("--model-key", metavar="KEY", help="which of several models to take, such as ema or app/model")
    add("--optimizer-key", metavar="KEY", help="which of several optimizers to take")
    add("--average-key", metavar="KEY", help="the state dict that has a moving average of the weights, such as ema")
    add("--strip-prefix", default="", metavar="TEXT", help="remove this from the start of names, such as module.")
    add("--rule", choices=RULES, help="the update rule, if the files leave it in doubt")
    add("--ignore-setting", action="append", default=[], metavar="KEY", help="a group's key that updates do not use")
    add("--format-version", type=int, choices=[1, 2, 3], help="write a zerocore checkpoint of this version")
    some_losses = f"go on without what the result cannot hold: some of {','.join(LOSSES)}"
    add("--allow-loss", type=losses, action="extend", default=[], metavar="LIST", help=some_losses)
    add("--allow-non-finite", action="store_true", help="convert state that has infinities or NaNs")
    return Options(**vars(parser.parse_args(arguments)))


def main(arguments: list[str], command: str = "examples/run convert") -> int:
    try:
        options = parse(arguments, command)
        warnings.filterwarnings("ignore", "Failed to initialize NumPy")
        from .conversion import convert

        with reading(options.source):
            report = convert(options)
        for line in report:
            print(line, file=sys.stderr if line.startswith("warning:") else sys.stdout)
        return 0
    except ModuleNotFoundError as error:
        problem = f"this Python lacks {error.name}: install that, or use examples/run convert"
    except (Refusal, OSError) as error:
        problem = str(error)
    print("error:", *problem.splitlines(), file=sys.stderr)
    return 1
