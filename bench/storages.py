"""Trains the example GPT and fine-tunes GPT-2 under each storage, and compares their losses with fp32 state's."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy

RUN = Path(__file__).resolve().parents[1] / "examples" / "run"
SEEDS = (0, 1, 2)
STORAGES = {
    "fp32 state": [],
    "Split24Master, CompactMoments": ["--master=split24", "--moments=compact"],
    "NoMaster, CompactMoments": ["--master=none", "--moments=compact"],
}
EXAMPLES = {"The example GPT": ["gpt", "--steps=1000"], "GPT-2": ["gpt2", "--steps=40", "--stage=1"]}


def losses(flags: list[str]) -> list[float]:
    with tempfile.NamedTemporaryFile("r") as log:
        subprocess.run([RUN, *flags, "--sample=0", "--log", log.name], stdout=subprocess.DEVNULL, check=True)
        return [json.loads(line)["loss"] for line in Path(log.name).read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run --storages", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the text to train on")
    parser.add_argument("--plot", type=Path, required=True, help="the picture to write, such as storages.svg")
    given = parser.parse_args()

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(2, len(EXAMPLES), figsize=(10, 5.5), sharex="col", layout="constrained")
    for (example, flags), above, below in zip(EXAMPLES.items(), *axes, strict=True):
        exact = None
        for storage, choice in STORAGES.items():
            runs = numpy.array([losses([*flags, *choice, f"--data={given.data}", f"--seed={seed}"]) for seed in SEEDS])
            curves = runs.reshape(len(SEEDS), 20, -1).mean(axis=2)
            exact = curves if exact is None else exact
            final, baseline = curves[:, -2:].mean(axis=1), exact[:, -2:].mean(axis=1)
            excess = ", ".join(f"{share:+.2%}" for share in final / baseline - 1)
            print(f"{example}, {storage}: final loss {final.mean():.4f}; against fp32 state {excess}", flush=True)
            steps = numpy.arange(1, 21) * runs.shape[1] / 20
            above.plot(steps, curves.mean(axis=0), label=storage)
            below.plot(steps, 100 * (curves / exact - 1).mean(axis=0))
        above.set(title=example, ylabel="loss")
        below.set(xlabel="step", ylabel="% above fp32 state")
    axes[0][0].legend()
    figure.savefig(given.plot, metadata={"Date": None})


if __name__ == "__main__":
    main()
