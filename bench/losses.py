"""Trains the example GPT and fine-tunes GPT-2 with settings that round, and compares their losses with exact runs'."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy

RUN = Path(__file__).resolve().parents[1] / "examples" / "run"
SEEDS = (0, 1, 2)
Flags = dict[str, list[str]]

SMALL_GPT = ["gpt", "--steps=500", "--stage=2"]
DISTILGPT2 = ["gpt2", "--model=distilbert/distilgpt2", "--precision=f32", "--steps=20", "--stage=2"]
# For each comparison, the runs and their variants. The first variant is exact.
COMPARISONS: dict[str, tuple[Flags, Flags]] = {
    "storages": (
        {"The example GPT": ["gpt", "--steps=1000"], "GPT-2": ["gpt2", "--steps=40", "--stage=1"]},
        {
            "fp32 state": [],
            "Split24Master, CompactMoments": ["--master=split24", "--moments=compact"],
            "NoMaster, CompactMoments": ["--master=none", "--moments=compact"],
        },
    ),
    "quantised": (
        {
            f"{model}, {rule}": [*flags, f"--optimizer={rule.lower()}"]
            for model, flags in [("The example GPT", SMALL_GPT), ("distilgpt2", DISTILGPT2)]
            for rule in ("AdamW", "Muon")
        },
        {"exact": []} | {f"{bits} bits": [f"--gradient-bits={bits}", f"--weight-bits={bits}"] for bits in (8, 4)},
    ),
}


def losses(flags: list[str]) -> list[float]:
    with tempfile.NamedTemporaryFile("r") as log:
        subprocess.run([RUN, *flags, "--sample=0", "--log", log.name], stdout=subprocess.DEVNULL, check=True)
        return [json.loads(line)["loss"] for line in Path(log.name).read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run --storages, or --quantised", description=__doc__)
    parser.add_argument("comparison", choices=COMPARISONS, help=argparse.SUPPRESS)
    parser.add_argument("--data", type=Path, required=True, help="the text to train on")
    parser.add_argument("--plot", type=Path, required=True, help="the picture to write, such as losses.svg")
    given = parser.parse_args()
    examples, variants = COMPARISONS[given.comparison]
    first = next(iter(variants))

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(2, len(examples), figsize=(10, 5.5), sharex="col", layout="constrained")
    for (example, flags), above, below in zip(examples.items(), *axes, strict=True):
        exact = None
        for variant, choice in variants.items():
            runs = numpy.array([losses([*flags, *choice, f"--data={given.data}", f"--seed={seed}"]) for seed in SEEDS])
            curves = runs.reshape(len(SEEDS), 20, -1).mean(axis=2)
            exact = curves if exact is None else exact
            final, baseline = curves[:, -2:].mean(axis=1), exact[:, -2:].mean(axis=1)
            excess = ", ".join(f"{share:+.2%}" for share in final / baseline - 1)
            print(f"{example}, {variant}: final loss {final.mean():.4f}; against {first} {excess}", flush=True)
            steps = numpy.arange(1, 21) * runs.shape[1] / 20
            above.plot(steps, curves.mean(axis=0), label=variant)
            below.plot(steps, 100 * (curves / exact - 1).mean(axis=0))
        above.set(title=example, ylabel="loss")
        below.set(xlabel="step", ylabel=f"% above {first}")
    axes[0][0].legend()
    figure.savefig(given.plot, metadata={"Date": None})


if __name__ == "__main__":
    main()
