"""prepare.py FOLDER [FLAG...]: fetches the model and tokenises the text. FOLDER gets the task, and the other flags."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer

# What model.hpp takes for granted.
ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be a whole number from {low} to {high}, not {text!r}")
        return int(text)

    return read


def read_flags(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser(allow_abbrev=False)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--encoding", default="utf-8-sig")  # UTF-8, with or without a byte-order mark
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--lora", type=whole_number(1, 1024), default=0)
    parser.add_argument("--batch", type=whole_number(1, 1024), default=2)
    parser.add_argument("--length", type=whole_number(1, 1_000_000), default=64)
    parser.add_argument("--sample", type=whole_number(0, 10_000), default=300)
    parser.add_argument("--rate", type=float)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--placement", choices=["cuda", "cpu", "auto"])
    flags, others = parser.parse_known_args(arguments)
    if flags.placement and flags.device != "cuda":
        raise ValueError("--placement needs --device cuda")
    if flags.rate is None:
        flags.rate = 1e-3 if flags.lora else 5e-5
    if not 0 < flags.rate < math.inf:
        raise ValueError(f"--rate must be positive and finite, not {flags.rate}")
    if flags.out and flags.out.exists() and any(flags.out.iterdir()):
        raise ValueError(f"--out must be a new or empty folder, and '{flags.out}' is not")
    return flags, others + ([f"--data={flags.data}"] if flags.data else [])


def read_text(path: Path | None, encoding: str) -> str:
    if path is None:
        return "\n".join(page.read_text("utf-8") for page in sorted(Path(__file__).parents[2].glob("docs/*.md")))
    try:
        return path.read_text(encoding)
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"cannot read '{path}': {error}; give its --encoding, such as utf-16 or cp1252") from error


def find_model(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name).resolve()
    wanted = ["config.json", "model*.safetensors*", "tokenizer*.json", "vocab.json", "merges.txt"]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted))
    except (OSError, ValueError) as error:
        raise ValueError(f"--model '{name}' is not a folder, and Hugging Face did not give it: {error}") from error


def read_config(folder: Path) -> dict[str, Any]:
    config = AutoConfig.from_pretrained(folder)
    for key, value in ARCHITECTURE.items():
        if getattr(config, key) != value:
            raise ValueError(f"the model's {key} is {getattr(config, key)!r}, but this example needs {value!r}")
    return config.to_dict() | {"n_inner": config.n_inner or 4 * config.n_embd}


def has_bare_names(folder: Path) -> bool:
    return any("wte.weight" in safe_open(file, "numpy").keys() for file in folder.glob("model*.safetensors"))


def make_sequences(folder: Path, text: str, length: int) -> numpy.ndarray:
    """Rows of `length` tokens and the one that follows, shuffled in the same way in every run."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    piece = 1 << 20  # the tokenizer needs far more memory than its result
    pieces = (tokenizer(text[at : at + piece], verbose=False)["input_ids"] for at in range(0, len(text) or 1, piece))
    tokens = numpy.concatenate([numpy.array(ids, numpy.int32) for ids in pieces])
    if len(tokens) <= length:
        raise ValueError(f"the text is too short: it has {len(tokens)} tokens, and training needs {length + 1}")
    rows = numpy.lib.stride_tricks.sliding_window_view(tokens, length + 1)[::length]
    return numpy.random.default_rng(0).permutation(rows)


def prepare(work: Path, arguments: list[str]) -> dict[str, Any]:
    flags, others = read_flags(arguments)
    text = read_text(flags.data, flags.encoding)
    model = find_model(flags.model)
    config = read_config(model)
    if flags.length > config["n_positions"]:
        raise ValueError(f"--length is {flags.length}, but the model has only {config['n_positions']} positions")
    sequences = make_sequences(model, text, flags.length)
    sequences.tofile(work / "tokens")
    out = flags.out or work / "out"
    out.mkdir(parents=True, exist_ok=True)
    task = {
        "config": config,
        "weights": str(model),
        "output": str(out / ("adapter_model.safetensors" if flags.lora else "model.safetensors")),
        "tokens": str(work / "tokens"),
        "bare_names": has_bare_names(model),
        "sequences": len(sequences),
        "base": str(model) if Path(flags.model).is_dir() else flags.model,
        "kept": flags.out is not None,
        "on_gpu": flags.device == "cuda",
        "placement": flags.placement or "cuda",
    } | {key: getattr(flags, key) for key in ["length", "batch", "lora", "rate", "sample"]}
    (work / "task.json").write_text(json.dumps(task))
    (work / "flags").write_text("".join(f"{flag}\0" for flag in [work, *others]), errors="surrogateescape")
    return task


if __name__ == "__main__":
    try:
        prepare(Path(sys.argv[1]), sys.argv[2:])
    except (OSError, ValueError, SafetensorError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
