"""Trains at stage 3 on 2 ranks, in fp32 and in bf16, and compares each step's loss with PyTorch's in fp32.

Other flags, such as --data, --model, --length and --lora, are those of examples/run gpt2.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy
import torch
from prepare import prepare
from transformers import AutoModelForCausalLM

RUN = Path(__file__).resolve().parents[1] / "run"
RANKS, STEPS = 2, 20
F32_DIFFERENCE, BF16_SHARE = 1e-3, 0.02


def train_with_zerocore(flags: list[str], precision: str, ranks: int = RANKS) -> list[dict[str, Any]]:
    """Returns the run's log."""
    with tempfile.NamedTemporaryFile("r") as log:
        fixed = [f"--ranks={ranks}", "--stage=3", f"--steps={STEPS}", f"--precision={precision}", f"--log={log.name}"]
        subprocess.run([str(RUN), "gpt2", "--sample=0", *flags, *fixed], check=True)
        return [json.loads(line) for line in log]


def with_adapters(model: Any, rank: int) -> Any:  # noqa: ANN401
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=rank, target_modules=["c_attn"], fan_in_fan_out=True))
    torch.manual_seed(0)  # the same draws as the example's
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            torch.nn.init.kaiming_uniform_(parameter, a=5**0.5)
    return model


def train_with_pytorch(flags: list[str], rates: list[float], ranks: int = RANKS) -> tuple[list[float], Any]:
    """One process takes all ranks' batches. Returns the losses and the model."""
    with tempfile.TemporaryDirectory() as work:
        task = prepare(Path(work), flags)
        rows = torch.from_numpy(numpy.fromfile(task["tokens"], numpy.int32)).long().view(task["sequences"], -1)
    model = AutoModelForCausalLM.from_pretrained(task["weights"], dtype=torch.float32)
    model = (with_adapters(model, task["lora"]) if task["lora"] else model).eval()  # no dropout
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(
        [
            {"params": [parameter for parameter in trained if parameter.dim() > 1], "weight_decay": 0.1},
            {"params": [parameter for parameter in trained if parameter.dim() <= 1], "weight_decay": 0},
        ]
    )
    losses = []
    size = ranks * task["batch"]
    for step, rate in enumerate(rates):
        tokens = rows[torch.arange(step * size, (step + 1) * size) % len(rows)]
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        losses.append(loss.item())
    return losses, model


def plot(path: Path, expected: numpy.ndarray, f32: numpy.ndarray, bf16: numpy.ndarray) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, (losses, gaps) = pyplot.subplots(2, sharex=True, figsize=(7, 5), height_ratios=[2, 1], layout="tight")
    steps = range(1, STEPS + 1)
    losses.plot(steps, expected, color="0.75", linewidth=5, label="PyTorch, fp32")
    for values, style, label in [(f32, "C0.-", "zerocore, fp32"), (bf16, "C1x--", "zerocore, bf16")]:
        losses.plot(steps, values, style, linewidth=1, label=label)
        gaps.semilogy(steps, abs(values - expected), style, linewidth=1)
    losses.set(ylabel="loss, nats per token", title=f"GPT-2 at stage 3 on {RANKS} ranks")
    losses.legend()
    gaps.set(xlabel="step", ylabel="distance from PyTorch", xticks=steps)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="examples/gpt2/parity", description=__doc__, allow_abbrev=False)
    parser.add_argument("--plot", type=Path, help="draw the curves in this file")
    own, flags = parser.parse_known_args()

    logs = [train_with_zerocore(flags, precision) for precision in ["f32", "bf16"]]
    expected = numpy.array(train_with_pytorch(flags, [line["learning_rate"] for line in logs[0]])[0])
    f32, bf16 = (numpy.array([line["loss"] for line in log], float) for log in logs)
    print("\nstep   PyTorch      fp32      bf16")
    for step, row in enumerate(zip(expected, f32, bf16, strict=True), 1):
        print(f"{step:4}", *(f"{loss:9.5f}" for loss in row))
    difference, share = abs(f32 - expected).max(), abs(bf16 / expected - 1).max()
    print(f"\nfp32 is within {difference:.1e} (limit {F32_DIFFERENCE:.0e}), bf16 within {share:.2%} ({BF16_SHARE:.0%})")
    if own.plot:
        plot(own.plot, expected, f32, bf16)
    if not (difference <= F32_DIFFERENCE and share <= BF16_SHARE):
        sys.exit("error: the losses do not match")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as failure:
        sys.exit(failure.returncode)
