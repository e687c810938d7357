"""A plain PyTorch loop under torchrun. `examples/run python --help` explains the flags."""

import argparse
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import zerocore as zc
from corpus import sequences
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser("examples/run python", add_help=False)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    for flag in ("--data", "--out", "--checkpoint"):
        parser.add_argument(flag, type=Path)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--precision", default="bf16" if torch.cuda.is_available() else "f32")
    parser.add_argument("--rule", default="adamw")
    parser.add_argument("--rate", type=float, default=1e-4)
    for flag in ("--gradient-bits", "--weight-bits"):
        parser.add_argument(flag, type=int, default=0)
    flags = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    rows = sequences(flags.data, tokenizer)
    model = AutoModelForCausalLM.from_pretrained(flags.model).train()
    device = "cuda" if torch.cuda.is_available() else "host"
    opt = zc.Optimizer(
        model,
        rule=flags.rule,
        stage=flags.stage,
        precision=flags.precision,
        max_grad_norm=1.0,
        device=device,
        gradient_bits=flags.gradient_bits,
        weight_bits=flags.weight_bits,
    )
    resumed = flags.checkpoint and opt.load_newest(flags.checkpoint)
    first = resumed.user_data["step"] if resumed else 0

    steps = tqdm(range(first, flags.steps), "training", initial=first, total=flags.steps, disable=opt.rank > 0)
    for step in steps:
        for group in opt.param_groups:
            group["lr"] = flags.rate * (1 - step / flags.steps)
        torch.manual_seed(step * opt.ranks + opt.rank)
        tokens = rows[torch.randint(len(rows), (2,))].to(model.device)
        loss = model(tokens, labels=tokens).loss
        opt.scale(loss).backward()
        result = opt.step()
        steps.set_postfix(loss=loss.item(), grad_norm=result.grad_norm)
        if flags.checkpoint and (step + 1) % 10 == 0:
            opt.save(flags.checkpoint / f"step-{step + 1}", user_data={"step": step + 1})
            opt.keep_last_checkpoints(flags.checkpoint, 2)

    if flags.out:
        opt.save_pretrained(flags.out)
    if opt.rank == 0:  # At stage 3 the other ranks send their shards from inside the barrier.
        written = model.eval().generate(rows[:1, :8].to(model.device), max_new_tokens=30, do_sample=True, top_k=20)
        print(tokenizer.decode(written[0]))
        if flags.out:
            tokenizer.save_pretrained(flags.out)
    opt.barrier()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except (zc.Error, OSError) as error:
        sys.exit(f"error: {error}")
