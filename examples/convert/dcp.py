"""The folders of torch.distributed.checkpoint: pickled metadata, and files of torch.save's archives end to end."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from . import torch_file
from .errors import reading, require
from .regions import File, Part
from .stand_ins import StandIn
from .tensors import Shape, Stored, Tiled
from .unpickling import Unpickler

METADATA = ".metadata"


def load_item(folder: Path, place: dict) -> Any:  # noqa: ANN401
    name = place["relative_path"]
    require(Path(name).name == name, f"{folder / METADATA} names a file outside its folder: {name!r}")
    transforms = place.get("transform_descriptors")
    require(not transforms, f"{folder} was saved with the extensions {transforms}: save it without them")
    return torch_file.load(Part(File(folder / name), place["offset"], place["length"]))


def tiled(shape: Shape, tiles: list[tuple[Shape, Stored]], folder: Path) -> Tiled:
    """The metadata has no checksum, so it has to agree with the tiles, which have. Tiled finds gaps."""
    axes = (axis for corner, tile in tiles if tile.numel for axis in zip(corner, tile.shape, shape, strict=True))
    inside = all(0 <= at <= whole - size for at, size, whole in axes)
    require(inside, f"{folder / METADATA} is damaged: a shard reaches outside its tensor of shape {list(shape)}")
    return Tiled(tiles[0][1].dtype, shape, tiles)


def with_lists(node: object) -> object:
    """The metadata's paths have a string for each key of a dict, and a number for each index of a list."""
    if not isinstance(node, dict):
        return node
    if node and all(isinstance(key, int) for key in node):
        return [with_lists(node[key]) for key in sorted(node)]
    return {key: with_lists(value) for key, value in node.items()}


def load(folder: Path) -> object:
    """The state dict that was saved, with whole tensors."""
    with reading(folder / METADATA), (folder / METADATA).open("rb") as file:
        saved = Unpickler(file, {}).load()
        expected = isinstance(saved, StandIn) and saved.kind.endswith(".Metadata")
        require(expected, f"{folder / METADATA} is not a distributed checkpoint's metadata, but {saved!r:.80}")
        metadata = saved.state
        items = defaultdict(list)
        for index, place in metadata["storage_data"].items():
            items[index.state["fqn"]].append((index.state.get("offset"), load_item(folder, place.state)))

        tree: dict = {}
        for key, entry in metadata["state_dict_metadata"].items():
            *parents, leaf = (metadata.get("planner_data") or {}).get(key, [key])
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            value = items[key][0][1]
            is_tiled = entry.state and isinstance(value, Stored)
            node[leaf] = tiled(entry.state["size"], items[key], folder) if is_tiled else value
        return with_lists(tree)
