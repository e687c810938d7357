"""finish.py FOLDER: makes the exported weights a model that transformers loads, and lets that write."""

import json
import sys
import unicodedata
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def complete(out: Path, task: dict[str, Any]) -> None:
    AutoTokenizer.from_pretrained(task["weights"]).save_pretrained(out)
    if task["lora"]:
        adapter = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": task["base"],
            "r": task["lora"],
            "lora_alpha": task["lora"],
            "target_modules": ["c_attn"],
            "fan_in_fan_out": True,
        }
        (out / "adapter_config.json").write_text(json.dumps(adapter, indent=2))
    else:
        AutoConfig.from_pretrained(task["weights"], dtype="float32").save_pretrained(out)


def write(out: Path, count: int) -> str:
    model = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(out)
    torch.manual_seed(0)
    tokens = model.generate(
        max_new_tokens=min(count, model.config.n_positions - 1),
        do_sample=True,
        temperature=0.7,
        pad_token_id=tokenizer.eos_token_id,
    )
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


def printable(line: str) -> str:
    return "".join("\ufffd" if unicodedata.category(c) == "Cc" and c != "\t" else c for c in line)


if __name__ == "__main__":
    task = json.loads((Path(sys.argv[1]) / "task.json").read_text())
    out = Path(task["output"]).parent
    complete(out, task)
    if task["kept"]:
        print(f"The result is in '{printable(str(out))}'.")
    if task["sample"]:
        print("\nIt writes:", *(f"  | {printable(line)}" for line in write(out, task["sample"]).splitlines()), sep="\n")
