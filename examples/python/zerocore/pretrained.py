"""Weights in Hugging Face's files. transformers and PEFT rename and fuse tensors between a file and a module."""

import copy
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import _core
from .attachment import Attachment, buffers_of
from .errors import CheckpointError, UsageError, some

TYPES = (torch.float32, torch.float16, torch.bfloat16)  # in the order of ExportType
SINGLE, INDEX, ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"


def require_recent_transformers() -> None:
    """Older ones lack hooks that the Trainer overrides, or scale an accumulated loss differently."""
    from packaging.version import Version
    from transformers import __version__

    if Version(__version__) < Version("5.6"):
        raise ImportError(f"zerocore needs transformers 5.6 or later, but this is {__version__}")


def is_a(model: nn.Module, package: str, kind: str) -> bool:
    found = package in sys.modules and isinstance(model, getattr(sys.modules[package], kind))
    if found:
        require_recent_transformers()
    return found


def placeholders(model: nn.Module) -> dict[str, torch.Tensor]:
    """A state dict that takes no memory. Each name has a tensor of its own, so one that is only renamed can be told."""
    tensors = dict(model.named_parameters(remove_duplicate=False)) | buffers_of(model)
    return {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in tensors.items()}


def renamed(before: dict[str, torch.Tensor], after: dict[str, torch.Tensor]) -> dict[str, str]:
    names = {id(tensor): name for name, tensor in before.items()}
    return {names[id(tensor)]: key for key, tensor in after.items() if id(tensor) in names}


def plain(name: str) -> str:
    """Without what torch.compile and the checkpoint wrapper add."""
    return re.sub(r"(_orig_mod|_checkpoint_wrapped_module)\.", "", name)


def adapter_names(model: Any, adapter: str) -> dict[str, str]:
    from peft import get_peft_model_state_dict

    tensors = placeholders(model)
    return renamed(tensors, get_peft_model_state_dict(model, dict(tensors), adapter))


def value_of(attachment: Attachment, model: nn.Module, name: str, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Collective."""
    tensor = (
        model.get_buffer(name)
        if name in dict(model.named_buffers(remove_duplicate=False))
        else model.get_parameter(name)
    )
    if not any(tensor is parameter for parameter in attachment.parameters.values()):
        return tensor.detach().to("cpu", copy=True)
    return attachment.core.read(name, _core.MASTER).to(dtype or torch.float32)


def save(attachment: Attachment, model: Any, folder: Path, dtype: torch.dtype | None, max_file_bytes: int) -> None:
    """Collective."""
    core = attachment.between_calls()
    if is_a(model, "peft", "PeftModel"):
        wanted = {name: None for adapter in model.peft_config for name in adapter_names(model, adapter)}
        state = placeholders(model) | {name: value_of(attachment, model, name, dtype) for name in wanted}
        attachment.on_rank_0("save_pretrained()", lambda: model.save_pretrained(str(folder), state_dict=state))
        return
    dtype = dtype or next(iter(attachment.first_types.values()))
    dtype = torch.float32 if dtype == torch.float64 else dtype
    if dtype not in TYPES:
        raise UsageError(f"weights can be saved as float32, float16 or bfloat16, but not as {dtype}")
    tensors = placeholders(model)
    for name in dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys():
        del tensors[name]  # Tied weights go once, under their first name.
    names = {name: plain(name) for name in tensors}
    is_transformer = is_a(model, "transformers", "PreTrainedModel")
    if is_transformer:
        from transformers.core_model_loading import revert_weight_conversion

        tensors = untied_by_transformers(model)
        names = renamed(tensors, revert_weight_conversion(model, {plain(name): t for name, t in tensors.items()}))
    if len(names) < len(tensors):
        save_converted(attachment, model, list(tensors), folder, dtype, max_file_bytes)
    else:
        is_large = sum(tensor.numel() for tensor in tensors.values()) * dtype.itemsize > max_file_bytes
        core.export_weights(
            folder / (INDEX if is_large else SINGLE), TYPES.index(dtype), max_file_bytes if is_large else None, names
        )
    if is_transformer:
        attachment.on_rank_0("save_pretrained()", lambda: save_configs(model, folder, dtype))


def untied_by_transformers(model: Any) -> dict[str, torch.Tensor]:
    """Without the names that `from_pretrained` ties to another, or makes anew."""
    tensors, parameters = placeholders(model), dict(model.named_parameters(remove_duplicate=False))
    for target, source in getattr(model, "all_tied_weights_keys", {}).items():
        if target != source and source in tensors and parameters.get(target) is parameters.get(source):
            tensors.pop(target, None)
    return {name: tensor for name, tensor in tensors.items() if name not in (model._keys_to_ignore_on_save or ())}


def save_configs(model: Any, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model).__name__]
    if model._auto_class is not None:
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def save_converted(
    attachment: Attachment, model: Any, names: list[str], folder: Path, dtype: torch.dtype, most: int
) -> None:
    """For a model whose files cut or fuse its tensors. Rank 0 holds one file at a time, of whole layers."""
    from safetensors.torch import save_file
    from transformers.core_model_loading import revert_weight_conversion

    by_layer: dict[str, list[str]] = {}
    for name in names:
        by_layer.setdefault(layer[0] if (layer := re.match(r".*?\.\d+\.", name)) else "", []).append(name)
    held: dict[str, torch.Tensor] = {}
    files: list[tuple[Path, dict[str, int]]] = []

    def write() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        state = {key: tensor.contiguous().clone() for key, tensor in revert_weight_conversion(model, held).items()}
        files.append(
            (Path(tempfile.mktemp(".partial", ".model-", folder)), {key: t.nbytes for key, t in state.items()})
        )
        save_file(state, files[-1][0], {"format": "pt"})

    def publish() -> None:
        final = (
            [SINGLE]
            if len(files) == 1
            else [f"model-{n + 1:05}-of-{len(files):05}.safetensors" for n in range(len(files))]
        )
        (folder / INDEX).unlink(missing_ok=True)  # It goes first and returns last, so no reader finds a mixture.
        for (path, _), name in zip(files, final, strict=True):
            os.replace(path, folder / name)
        for stale in {folder / SINGLE, *folder.glob("model-*-of-*.safetensors")} - {folder / name for name in final}:
            stale.unlink(missing_ok=True)
        if len(files) > 1:
            homes = {key: name for (_, sizes), name in zip(files, final, strict=True) for key in sizes}
            total = sum(sum(sizes.values()) for _, sizes in files)
            (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": homes}, indent=2))

    try:
        size = 0
        for number, layer_names in enumerate(by_layer.values(), 1):
            for name in layer_names:
                size += (value := value_of(attachment, model, name, dtype)).nbytes
                if attachment.core.rank == 0:
                    held[plain(name)] = value
            if size >= most or number == len(by_layer):
                attachment.on_rank_0("save_pretrained()", write)
                held.clear()
                size = 0
        attachment.on_rank_0("save_pretrained()", publish)
    finally:
        for path, _ in files:
            path.unlink(missing_ok=True)


def match_keys(model: Any, keys: list[str], path: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """The file's key for each name that is only renamed, and transformers' converters for the others."""
    own = {plain(name): name for name in placeholders(model)}
    if is_a(model, "peft", "PeftModel"):
        own = {
            re.sub(r"^base_model\.model\.|\.(base_layer|original_module)(?=\.)", "", key): name
            for key, name in own.items()
        }
        model = model.get_base_model()
    if not is_a(model, "transformers", "PreTrainedModel"):
        return {own[plain(key)]: key for key in keys if plain(key) in own}, {}
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    names, converted = {}, {}
    for key in sorted(keys, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if target not in own and key in own:
            target, pattern = key, None
        if target in own and pattern is None:
            names[own[target]] = key
        elif target in own:
            if target not in converted:
                converted[target] = copy.deepcopy(by_pattern[pattern])
            converted[target].add_tensor(target, key, pattern, lambda key=key: read_tensor(path, key))

    def convert(target: str) -> dict[str, torch.Tensor]:
        made = converted[target].convert(target, model=model, config=model.config)
        return {own[key]: value[0] if isinstance(value, list) else value for key, value in made.items() if key in own}

    return names, {own[target]: lambda target=target: convert(target) for target in converted}


def read_tensor(path: Path, key: str) -> torch.Tensor:
    from safetensors import safe_open

    if path.is_dir():
        path /= INDEX if (path / INDEX).exists() else SINGLE
    if path.name.endswith(".index.json"):
        path = path.parent / json.loads(path.read_bytes())["weight_map"][key]
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)


def load(attachment: Attachment, model: Any, path: Path, allow_missing: bool, allow_extra: bool) -> list[str]:
    """Collective. Returns the parameters that the files lack."""
    core = attachment.between_calls()
    expected = dict(attachment.parameters)
    converters: dict[str, Any] = {}
    if is_a(model, "peft", "PeftModel") and (path / ADAPTER).exists():
        keys = list(_core.list_weights(path := path / ADAPTER))
        wanted = adapter_names(model, "default" if "default" in model.peft_config else model.active_adapter)
        names = {name: key for name, key in wanted.items() if key in keys}
        expected = {name: parameter for name, parameter in expected.items() if name in wanted}
    else:
        keys = list(_core.list_weights(path))
        names, converters = match_keys(model, keys, path)
        if is_a(model, "peft", "PeftModel"):  # These are the base model's files.
            expected = {name: parameter for name, parameter in expected.items() if name not in attachment.trainable}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    covered = {id(parameters.get(name)) for name in (*names, *converters)}
    missing = [name for name, parameter in expected.items() if id(parameter) not in covered]
    extra = [] if hasattr(model, "config") else sorted(set(keys) - set(names.values()))  # transformers ignores them too
    if missing and not allow_missing and not converters:
        raise CheckpointError(f"{str(path)!r} does not fit the model. It lacks {some(missing)} (see allow_missing)")
    if extra and not allow_extra:
        raise CheckpointError(f"{str(path)!r} does not fit the model. The model lacks {some(extra)} (see allow_extra)")
    # One converter may make several parameters, so what is missing is known only once they have run.
    for convert in converters.values():
        for name, value in convert().items():
            core.write(name, _core.MASTER, value, True)
            covered.add(id(parameters[name]))
    core.import_weights(path, names)
    attachment.unset = [
        name for name in attachment.unset if name not in names and id(parameters.get(name, path)) not in covered
    ]
    missing = [name for name in missing if id(parameters[name]) not in covered]
    if missing and not allow_missing:
        raise CheckpointError(
            f"{str(path)!r} lacks {some(missing)} (see allow_missing). The other weights were imported"
        )
    return missing
