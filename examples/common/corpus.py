"""Text for the Python examples."""

import sys
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

LENGTH = 64


def sequences(file: Path | None, tokenizer: PreTrainedTokenizerBase) -> torch.Tensor:
    """Rows of tokens. Without a file, the text is zerocore's manual."""
    paths = [file] if file else sorted((Path(__file__).resolve().parents[2] / "docs").glob("*.md"))
    try:
        text = "\n".join(path.read_text(encoding="utf-8-sig") for path in paths)
    except (OSError, UnicodeError) as error:
        sys.exit(f"error: {file} cannot be read as UTF-8 text: {error}")
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < LENGTH:
        sys.exit(f"error: {file} has {len(tokens)} tokens, but a sequence takes {LENGTH}")
    return tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
