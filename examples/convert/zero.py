"""DeepSpeed's ZeRO folders. Each rank saves a partition of each flat group of masters, and of its moments."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from . import model_state, scalers, torch_file, trees
from .errors import reading, require
from .options import Names, Options
from .regions import File
from .state import Foreign
from .tensors import Joined, Lazy, Shape, Stored, stretch

OPTIMIZER_FILES = "*zero_pp_rank_*_optim_states.pt"
# The keys of a model's file that only describe its state.
OWN_KEYS = (
    *("buffer_names", "param_shapes", "frozen_param_shapes", "frozen_param_fragments", "shared_params"),
    *("sparse_tensor_module_names", "dp_world_size", "mp_world_size", "ds_config", "ds_version"),
)


def tag_folder(source: Path) -> Path | None:
    """The folder of one save, if `source` is one or names one."""
    if (source / "latest").is_file():
        folder = source / (source / "latest").read_text().strip()
        require(any(folder.glob(OPTIMIZER_FILES)), f"{source / 'latest'} names {folder}, which has no ZeRO files")
        return folder
    return source if any(source.glob(OPTIMIZER_FILES)) else None


def optimizer_files(folder: Path) -> list[Path]:
    """By rank."""
    names = [path.name for path in folder.glob("*_states.pt")]
    for name in names:
        split = re.search(r"^layer_|expert|^expp_|mp_rank_(?!00_)", name)
        require(not split, f"{folder / name} is of tensor, pipeline or expert parallelism, which is not converted")
    prefix = "bf16_" if any(name.startswith("bf16_") for name in names) else ""
    count = sum(name.endswith("_optim_states.pt") for name in names)
    return [folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(count)]


def cut_group(partitions: Sequence[Stored], shapes: dict[str, Shape], gaps: Sequence[int]) -> dict[str, Lazy]:
    """Stages 1 and 2: the partitions, end to end, hold whole parameters, each followed by its gap."""
    tensors: dict[str, Lazy] = {}
    position = 0
    for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
        tensors[name] = Joined(partitions[0].dtype, shape, stretch(partitions, position, math.prod(shape)))
        position += math.prod(shape) + gap
    padding = sum(partition.numel for partition in partitions) - position
    require(0 <= padding < 2 * len(partitions), f"the partitions in {partitions[0].path.parent} do not fit the model")
    return tensors


def cut_parameters(partitions: Sequence[Stored], shapes: dict[str, Shape]) -> dict[str, Lazy]:
    """Stage 3: each partition has an equal share of every parameter, which is padded at its end."""
    tensors: dict[str, Lazy] = {}
    position = 0
    for name, shape in shapes.items():
        size = math.prod(shape)
        share = -(-size // len(partitions))
        counts = (min(share, max(size - rank * share, 0)) for rank in range(len(partitions)))
        parts = [partition.flat_slice(position, count) for partition, count in zip(partitions, counts, strict=True)]
        tensors[name] = Joined(partitions[0].dtype, shape, parts)
        position += share
    fits = all(partition.numel == position for partition in partitions)
    require(fits, f"the partitions in {partitions[0].path.parent} do not fit the model")
    return tensors


def configured_decay(config: dict) -> dict[str, bool]:
    """DeepSpeed's own Adams do not save how they decay, but its configuration may say."""
    optimizer = config.get("optimizer", {})
    kind = optimizer.get("type", "").lower()
    decoupled = kind == "adamw" or optimizer.get("params", {}).get("adam_w_mode", True)
    return {"decoupled_weight_decay": decoupled} if kind in ("adam", "adamw") else {}


def load_untrained(folder: Path, stage: int, ranks: int, options: Options) -> tuple[dict, dict[str, Lazy]]:
    """Rank 0's file of the model, and the weights that it has. Those of trained parameters are not the masters."""
    prefixes = [f"zero_pp_rank_{rank}_" for rank in range(ranks)] if stage == 3 else [""]
    models = [torch_file.load(File(folder / f"{prefix}mp_rank_00_model_states.pt")) for prefix in prefixes]
    weights = model_state.tensors_of(models[0]["module"], options)
    if stage == 3:
        weights = {name: weights[name] for name in models[0]["buffer_names"] if name in weights}
        for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
            weights |= cut_parameters([model["frozen_param_fragments"][name] for model in models], {name: shape})
    return models[0], weights


def load(folder: Path, options: Options) -> Foreign:
    with reading(folder):
        ranks = [torch_file.load(File(path))["optimizer_state_dict"] for path in optimizer_files(folder)]
        first = ranks[0]
        counts = first["partition_count"] if isinstance(first["partition_count"], list) else [first["partition_count"]]
        require(set(counts) == {len(ranks)}, f"{folder} has files of {len(ranks)} ranks, but {max(counts)} partitions")
        stage = 3 if "fp32_flat_groups" in first else 2
        masters = [rank["fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"] for rank in ranks]
        optimizers = [rank["optimizer_state_dict" if stage == 3 else "base_optimizer_state"] for rank in ranks]
        require(isinstance(optimizers[0], dict), f"{folder} was saved with elastic_checkpoint: save it without")
        model, weights = load_untrained(folder, stage, len(ranks), options)
        require(model["param_shapes"], f"{folder} was saved without ZeRO, or with no optimizer")
        config = model["ds_config"] if isinstance(model.get("ds_config"), dict) else {}  # or else it is a path
        delayed = config.get("zero_optimization", {}).get("zenflow") is not None
        require(not delayed, f"{folder} was trained with zenflow, whose delayed updates zerocore lacks")

        def cut(flat: int, partitions: Sequence[Stored]) -> dict[str, Lazy]:
            shapes, gaps = model["param_shapes"][flat], first.get("param_alignment_paddings")
            if stage == 3:
                return cut_parameters(partitions, shapes)
            return cut_group(partitions, shapes, gaps[flat] if gaps else [0] * len(shapes))

        # To the inner optimizer each flat group is one parameter. At stage 3 a group may have several.
        saved_groups = optimizers[0]["param_groups"]
        groups = [configured_decay(config) | group | {"params": []} for group in saved_groups]
        flats = [(index, key) for index, group in enumerate(saved_groups) for key in group["params"]]
        state: dict[str, dict] = {}
        for flat, ((index, key), shapes) in enumerate(zip(flats, model["param_shapes"], strict=True)):
            groups[index]["params"] += shapes
            groups[index].pop("param_names", None)
            weights |= cut(flat, [partitions[flat] for partitions in masters])
            for entry, value in optimizers[0]["state"].get(key, {}).items():
                if entry == "exp_avg_sq" and "eps" not in groups[index]:
                    continue  # DeepSpeedCPULion allocates it, and never uses it
                values = dict.fromkeys(shapes, value)
                if isinstance(value, Lazy) and value.shape:
                    values = cut(flat, [optimizer["state"][key][entry] for optimizer in optimizers])
                for name in shapes:
                    state.setdefault(name, {})[entry] = values[name]

        taken = [key for key, value in trees.children(model["module"], "module") if isinstance(value, Lazy)]
        scaler = first["loss_scaler"].state if "loss_scaler" in first else None
        return Foreign(
            origin=f"DeepSpeed ZeRO on {len(ranks)} ranks",
            weights=weights,
            groups=groups,
            state=state,
            scaler=scalers.from_deepspeed(scaler) if scaler else scalers.Scaler(),
            names=Names(tied=model.get("shared_params"), buffers=model["buffer_names"]),
            left_out=trees.left_out(model, [*OWN_KEYS, *taken]),
        )
