"""Fits a checkpoint to an older version of the format."""

from . import index as indexes
from .checkpoint import Checkpoint, whole
from .errors import some
from .tensors import Lazy, Stored


def later_rows(index: dict) -> dict[str, str]:
    """As a loss. Rows that have had as many steps as the others are none."""
    entries = index["parameters"].items()
    names = [name for name, entry in entries if any(n != entry["steps"] for _, n in entry.get("later_rows", []))]
    return {"later_rows": f"the step counts of the rows that were added later to {some(names)}"} if names else {}


def losses(index: dict, version: int) -> dict[str, str]:
    if version >= 3:
        return {}
    found = {}
    if rules := sorted(set(filter(None, index["rules"]))):
        found["rules"] = f"the names of the rules, {some(rules)}"
    if index["lineage"] != [[index["stamp"]] * 2]:
        found["lineage"] = "the lineage, which says what run it belongs to"
    if "seed" in index:
        found["seed"] = f"the seed of stochastic rounding, {index['seed']}"
    return found | later_rows(index)


def without_parts(checkpoint: Checkpoint[Stored]) -> Checkpoint:
    """For version 1. Each tensor that has parts goes whole, in row-major order, to the first rank that had some."""
    files: list[dict[str, Lazy]] = [dict(file) for file in checkpoint.files]
    entries = {name: dict(entry) for name, entry in checkpoint.index["parameters"].items()}
    for name, entry in entries.items():
        if entry.pop("parts", None) and (slices := indexes.slices_of(entry)):
            for field in indexes.fields_of(checkpoint.index, entry):
                for rank, _ in slices:
                    del files[rank][f"{field}/{name}"]
                files[slices[0][0]][f"{field}/{name}"] = whole(checkpoint, field, name)
            entry["runs"] = [[slices[0][0], 1, 1, sum(count for _, count in slices)]]
    return Checkpoint(checkpoint.index | {"parameters": entries}, files)
