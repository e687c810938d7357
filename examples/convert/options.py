"""What the user says: the flags, and the file of --names."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from .errors import reading, require


@dataclass
class Options:
    source: Path
    destination: Path
    names: Path | None
    in_order: bool
    weights: Path | None
    model_key: str | None
    optimizer_key: str | None
    average_key: str | None
    strip_prefix: str
    rule: str | None
    ignore_setting: list[str]
    format_version: int | None
    allow_loss: list[str]
    allow_non_finite: bool


@dataclass
class Names:
    """The facts about a PyTorch run that a state dict or a checkpoint leaves out. None means unknown."""

    groups: list[list[str]] | None = None
    tied: dict[str, str] | None = None  # from an alias to the parameter's first name
    buffers: list[str] | None = None
    settings: list[dict] | None = None  # each group's, as the optimizer that will load the result has them
    scaler: dict | None = None  # the state dict of the GradScaler that will

    def without_prefix(self, prefix: str) -> "Names":
        def strip(names: list[str]) -> list[str]:
            return [name.removeprefix(prefix) for name in names]

        return replace(
            self,
            groups=self.groups and [strip(group) for group in self.groups],
            tied=self.tied and dict(zip(strip(list(self.tied)), strip(list(self.tied.values())), strict=True)),
            buffers=self.buffers and strip(self.buffers),
        )


def read_names(path: Path | None) -> Names:
    if path is None:
        return Names()
    with reading(path):
        names = Names(**json.loads(path.read_bytes()))
        lists = [*(names.groups or []), list((names.tied or {}).values()), names.buffers or []]
        require(
            all(isinstance(entries, list) and all(isinstance(name, str) for name in entries) for entries in lists),
            f'{path} must be like {{"groups": [[NAME, ...], ...], "tied": {{ALIAS: NAME}}, "buffers": [NAME, ...]}}',
        )
        objects = all(isinstance(entry, dict) for entry in [*(names.settings or []), names.scaler or {}])
        require(objects, f'in {path}, "settings" must be a list of objects, and "scaler" an object')
        return names
