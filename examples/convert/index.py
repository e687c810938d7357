"""A zerocore checkpoint's index, as docs/checkpoint-format.md specifies it. In memory it has version 3's keys."""

import itertools
import json
import math
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from .errors import require, some
from .state import AVERAGE

NAME, FORMAT, VERSION = "zerocore.index.json", "zerocore-checkpoint", 3
OPENING_BYTES = 31
STAMP_LIMIT = 10**18


def with_checksum(rest: bytes) -> bytes:
    return f'{{"checksum":"{xxh3_64_hexdigest(rest)}",'.encode() + rest


def slices_of(entry: dict) -> list[tuple[int, int]]:
    """The rank and the length of each."""
    return [(first + stride * i, count) for first, stride, ranks, count in entry["runs"] for i in range(ranks)]


def moments_of(index: dict, entry: dict) -> list[str]:
    return entry.get("moments", index["moments"]) if entry["trainable"] else []


def fields_of(index: dict, entry: dict) -> list[str]:
    """What the files hold of a parameter."""
    return ["weight", *moments_of(index, entry), *[AVERAGE] * (entry["trainable"] and index.get("average", False))]


def is_count(value: object, limit: int) -> bool:
    return type(value) is int and 0 <= value < limit


def entry_is_sound(entry: dict, index: dict) -> bool:
    size, ranks = math.prod(entry["shape"]), len(index["file_bytes"])
    parts, run = entry.get("parts", (1, 1))
    later = [[0, entry["steps"]], *entry.get("later_rows", [])]
    is_named = "checksums" in entry and not entry["trainable"]
    return (
        sum(count * length for _, _, count, length in entry["runs"]) == (0 if is_named else size)
        and all(min(rest) > 0 and 0 <= first < ranks - rest[0] * (rest[1] - 1) for first, *rest in entry["runs"])
        and min(parts, run) > 0
        and size % (parts * run) == 0
        and (is_count(entry["group"], len(index["groups"])) or not entry["trainable"])
        and all(a[0] < b[0] < (entry["shape"] or [0])[0] and a[1] >= b[1] >= 0 for a, b in itertools.pairwise(later))
    )


def check(index: dict, path: Path) -> None:
    rules, lineage = index["rules"], index["lineage"]
    sound = {
        "rules": len(rules) == len(index["groups"]) and all(isinstance(rule, str | None) for rule in rules),
        "lineage": lineage
        and all(len(pair) == 2 and all(is_count(number, STAMP_LIMIT) for number in pair) for pair in lineage)
        and lineage[-1][1] == index["stamp"],
        "seed": is_count(index.get("seed", 0), 2**64),
    }
    wrong = [key for key in sound if not sound[key]]
    wrong += [name for name, entry in index["parameters"].items() if not entry_is_sound(entry, index)]
    require(not wrong, f"{path} breaks the format in {some(wrong)}")


def without_version_3(index: dict) -> dict:
    def without(node: dict, *keys: str) -> dict:
        return {key: value for key, value in node.items() if key not in keys}

    entries = {name: without(entry, "later_rows", "working") for name, entry in index["parameters"].items()}
    # The releases of those versions refuse a setting that they do not know.
    groups = [group if group.get("polar_express") else without(group, "polar_express") for group in index["groups"]]
    return without(index, "rules", "lineage", "seed") | {"parameters": entries, "groups": groups}


def read(path: Path) -> dict:
    text = path.read_bytes()
    require(text == with_checksum(text[OPENING_BYTES:]), f"{path} is damaged or was edited: its checksum is wrong")
    index = json.loads(text)
    del index["checksum"]
    require(index["format"] == FORMAT, f"{path} is not the index of a zerocore checkpoint")
    require(index["version"] <= VERSION, f"{path} has format version {index['version']}: use a newer zerocore")
    require(index["version"] >= 1, f"{path} has format version {index['version']}, which does not exist")
    if index["version"] < 3:
        index = without_version_3(index) | {"rules": [None] * len(index["groups"]), "lineage": [[index["stamp"]] * 2]}
    check(index, path)
    return index


def write(index: dict, version: int, path: Path) -> None:
    stored = (index if version >= 3 else without_version_3(index)) | {"version": version}
    path.write_bytes(with_checksum(json.dumps(stored, allow_nan=False, separators=(",", ":")).encode()[1:]))
