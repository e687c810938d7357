"""The other side of python_test.cpp: python_peer.py write|read FOLDER."""

import json
import math
import struct
import sys
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from xxhash import xxh3_64_intdigest

try:
    from ml_dtypes import bfloat16
except ImportError:  # the converter's tests use read_checkpoint without it, on other types
    bfloat16 = None

SHAPES = {"wte": (301, 257), '層/"в"\\\n.😀': (3,), "scalar": (), "empty": (0, 4), "norm": (5,)}
TYPES = {"f32": np.float32, "f16": np.float16, "bf16": bfloat16}
BLOCK = 65536
SAMPLES = Path(__file__).parent

Tensors = dict[str, np.ndarray]


def model(period: int, divisor: int, dtype: type) -> Tensors:
    def tensor(shape: tuple[int, ...], kind: type) -> np.ndarray:
        values = (np.arange(math.prod(shape)) % period - 100).astype(np.float32) / np.float32(divisor)
        return values.astype(kind).reshape(shape)

    return {name: tensor(shape, np.float32 if name == "norm" else dtype) for name, shape in SHAPES.items()}


def split(file: bytes) -> tuple[bytes, bytes]:
    """What precedes the data, and the data."""
    start = 8 + struct.unpack_from("<Q", file)[0]
    return file[:start], file[start:]


def write(folder: Path) -> None:
    extra = {"position_ids": np.arange(3, dtype=np.int64)}
    for name, dtype in TYPES.items():
        save_file(model(251, 8, dtype) | extra, folder / f"{name}.safetensors", {"format": "pt"})

    opening, data = split((folder / "f32.safetensors").read_bytes())
    header = opening[8:] + b" "
    (folder / "unaligned.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)

    tensors = model(251, 8, bfloat16) | extra
    tensors["lm_head"] = tensors.pop("wte")
    weight_map = {name: f"part {number % 2}.safetensors" for number, name in enumerate(tensors)}
    (folder / "set").mkdir()
    for file in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / "set" / file)
    (folder / "set/model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}, indent=2))


def check_equal(found: Tensors, expected: Tensors) -> None:
    assert found.keys() == expected.keys(), found.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert found[name].tobytes() == tensor.tobytes(), name


def read_state_file(path: Path) -> Tensors:
    opening, data = split(path.read_bytes())
    ranges = sorted(entry["data_offsets"] for name, entry in json.loads(opening[8:]).items() if name != "__metadata__")
    blocks = [data[at : min(at + BLOCK, end)] for begin, end in ranges[:-1] for at in range(begin, end, BLOCK)]
    tensors = load_file(path)
    *sums, seal = tensors["checksums"].tolist()
    assert sums == [xxh3_64_intdigest(block) for block in blocks]
    assert seal == xxh3_64_intdigest(tensors["checksums"][:-1].tobytes(), seed=xxh3_64_intdigest(opening))
    return tensors


def read_index(folder: Path) -> dict:
    text = (folder / "zerocore.index.json").read_bytes()
    assert text[:31] == b'{"checksum":"%016x",' % xxh3_64_intdigest(text[31:])
    index = json.loads(text)
    assert index["format"] == "zerocore-checkpoint" and index["version"] in (1, 2, 3)
    if index["version"] == 1:
        assert not any("parts" in entry for entry in index["parameters"].values())
    if index["version"] == 3:
        assert len(index["rules"]) == len(index["groups"])
        assert all(rule is None or isinstance(rule, str) for rule in index["rules"])
        assert all(0 <= run < 10**18 and 0 <= stamp < 10**18 for run, stamp in index["lineage"])
        assert index["lineage"][-1][1] == index["stamp"]
        assert 0 <= index.get("seed", 0) < 2**64
        for entry in index["parameters"].values():
            row, steps = 0, entry["steps"]
            for later_row, later_steps in entry.get("later_rows", []):
                assert row < later_row < entry["shape"][0] and 0 <= later_steps <= steps
                row, steps = later_row, later_steps
    return index


def read_checkpoint(folder: Path, field: str) -> Tensors:
    """Follows docs/checkpoint-format.md. It gives the parameters that have the field."""
    index = read_index(folder)
    paths = [folder / f"state-{index['stamp']}-{rank}.safetensors" for rank in range(len(index["file_bytes"]))]
    assert [path.stat().st_size for path in paths] == index["file_bytes"]
    files = [read_state_file(path) for path in paths]

    def join(name: str, entry: dict) -> np.ndarray:
        ranks = [first + stride * i for first, stride, count, _ in entry["runs"] for i in range(count)]
        slices = [np.empty(0, np.float32)] + [files[rank][f"{field}/{name}"] for rank in ranks]
        parts, run = entry.get("parts", (1, 1))
        return np.concatenate(slices).reshape(parts, -1, run).swapaxes(0, 1).reshape(entry["shape"])

    def has_field(entry: dict) -> bool:
        kept = [*entry.get("moments", index["moments"]), *(["weight_average"] if index.get("average") else [])]
        return field == "weight" or (entry["trainable"] and field in kept)

    return {name: join(name, entry) for name, entry in index["parameters"].items() if has_field(entry)}


def first_values(parameter: int, shape: tuple[int, ...]) -> np.ndarray:
    """What Description::initial gives in tests/support/description.hpp."""
    bits = np.uint64((parameter + 1) * 0x9E3779B97F4A7C15 % 2**64) + np.arange(math.prod(shape), dtype=np.uint64)
    for _ in range(3):
        bits = (bits ^ bits >> np.uint64(31)) * np.uint64(0xD6E8FEB86659FD93)
    return ((bits >> np.uint64(40)).astype(np.float32) / np.float32(2**23) - np.float32(1)).reshape(shape)


def read_samples() -> None:
    """The values are those that the C++ tests expect of these checkpoints."""
    weight = np.arange(512, dtype=np.float32).reshape(4, 128) / np.float32(199)
    check_equal({"weight": read_checkpoint(SAMPLES / "version_1", "weight")["weight"]}, {"weight": weight})
    found = read_checkpoint(SAMPLES / "version_2", "weight")
    expected = {"wide": first_values(0, (12, 12)), "tall": first_values(1, (12, 12)), "gain": first_values(3, (7,))}
    check_equal({name: found[name] for name in expected}, expected)


def read(folder: Path) -> None:
    read_samples()

    def exported(dtype: type) -> Tensors:
        tensors = model(9973, 7, dtype)
        return tensors | {"lm_head": tensors["wte"]}

    for name in ("f32", "f16"):
        check_equal(load_file(folder / f"{name}.safetensors"), exported(TYPES[name]))
        with safe_open(folder / f"{name}.safetensors", "numpy") as file:
            assert file.metadata() == {"format": "pt"}

    index = json.loads((folder / "set/model.safetensors.index.json").read_bytes())
    assert set(index["weight_map"].values()) == {f"model-0000{part}-of-00002.safetensors" for part in (1, 2)}
    tensors = {name: load_file(folder / "set" / file)[name] for name, file in index["weight_map"].items()}
    check_equal(tensors, exported(bfloat16))
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())

    check_equal(read_checkpoint(folder / "checkpoint", "weight"), model(9973, 7, np.float32))
    for field, after_one_step in (("exp_avg", 0.1 * 0.5), ("exp_avg_sq", 0.001 * 0.25)):
        np.testing.assert_allclose(read_checkpoint(folder / "checkpoint", field)["wte"], after_one_step, rtol=1e-4)


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](Path(sys.argv[2]))
