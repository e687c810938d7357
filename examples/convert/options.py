"""What the user says: the flags, and the file of --names."""

import json
from dataclasses import dataclass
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
    strip_prefix: str
    rule: str | None
    ignore_setting: list[str]


@dataclass
class Names:
    """The facts about a model that a state dict leaves out. None means unknown."""

    groups: list[list[str]] | None = None
    tied: dict[str, str] | None = None  # from an alias to the parameter's first name
    buffers: list[str] | None = None

    def without_prefix(self, prefix: str) -> "Names":
        def strip(names: list[str]) -> list[str]:
            return [name.removeprefix(prefix) for name in names]

        return Names(
            self.groups and [strip(group) for group in self.groups],
            self.tied and {alias.removeprefix(prefix): name.removeprefix(prefix) for alias, name in self.tied.items()},
            self.buffers and strip(self.buffers),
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
        return names
