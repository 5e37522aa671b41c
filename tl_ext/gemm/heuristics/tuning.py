"""The file in which `tl-ext tune` leaves its winners."""

import json
import os
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args

from filelock import FileLock

from ...files import replacing, user_folder
from ...intrinsics.emit import positive_ints
from ..config import GemmConfig, Schedule
from ..desc import MAX_EXTENT

VERSION = 2
MOST_BYTES = 16 * 2**20
_FIELDS = "schedule", "tile", "warps", "stages", "splits", "width", "multicast"


@dataclass(frozen=True, order=True)
class Key:
    """The file's "layer". `gpu` is its full name."""

    gpu: str
    dtype: str
    out: str
    n: int
    k: int


@dataclass(frozen=True, order=True)
class Winner:
    key: Key
    m: int
    config: GemmConfig


def location() -> Path:
    return Path(os.environ.get("TL_EXT_TUNING") or user_folder("XDG_CONFIG_HOME", ".config") / "tuning.json")


def read(path: Path) -> list[Winner]:
    """None if there is no file."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise ValueError(f"it may have {MOST_BYTES} bytes")
        document = json.loads(content)
        if (version := positive_ints([document["version"]], 1, "version")[0]) <= VERSION:
            return [_winner(**(_from_version_1(**entry) if version == 1 else entry)) for entry in document["winners"]]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"the tuning file {path} is damaged ({error!s:.400}); delete it, and tune again") from None
    raise ValueError(f"the tuning file {path} has version {version}, and this tl-ext reads up to {VERSION}; upgrade it")


def _winner(layer: dict[str, Any], m: int, config: dict[str, Any]) -> Winner:
    sizes: dict[str, Any] = {
        name: positive_ints(config[name], count, name) for name, count in (("tile", 3), ("warps", 2))
    }
    key, found = Key(**layer), GemmConfig(**config | sizes)
    counts = positive_ints([m, key.n, key.k, found.stages, found.splits], 5, "m, n, k, stages and splits")
    if max(*counts, *found.tile, *found.warps) > MAX_EXTENT:
        raise ValueError(f"a number may be at most {MAX_EXTENT}")
    are_named = all(isinstance(name, str) for name in (key.gpu, key.dtype, key.out))
    is_launch = type(found.width) is int and found.width >= 0 and type(found.multicast) is bool
    if not (are_named and is_launch and found.schedule in get_args(Schedule) and config.keys() <= {*_FIELDS}):
        raise ValueError(f"no kernel is {config}, for {layer}")
    return Winner(key, m, found)


def _from_version_1(layer: dict[str, Any], m: int, recipe: dict[str, Any], splits: int) -> dict[str, Any]:
    layer, config = {**layer}, {**recipe, "splits": splits}
    if config.pop("is_split", False) is not (splits != 1):
        raise ValueError(f"no kernel is {recipe}, in {splits} splits")
    layer["gpu"] = layer.pop("card")
    return {"layer": layer, "m": m, "config": config}


def _entry(winner: Winner) -> dict[str, Any]:
    config = {name: getattr(winner.config, name) for name in _FIELDS}
    return {"layer": asdict(winner.key), "m": winner.m, "config": config}


def add(winners: Iterable[Winner], path: Path) -> None:
    """They replace earlier ones for the same layer and M."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"), replacing(path) as draft:
        merged = {(winner.key, winner.m): winner for winner in (*read(path), *winners)}
        lines = ",\n".join(json.dumps(_entry(winner)) for winner in sorted(merged.values()))
        draft.write_text(f'{{"version": {VERSION}, "winners": [\n{lines}\n]}}\n')
    _stored.cache_clear()


def winners_for(key: Key) -> list[Winner]:
    """By M. A process reads the file once."""
    return sorted(winner for winner in _stored(location()) if winner.key == key)


@cache
def _stored(path: Path) -> list[Winner]:
    try:
        return read(path)
    except ValueError as error:  # It can only cost speed, which is no reason to stop serving.
        warnings.warn(f"{error}; until then it is ignored", stacklevel=1)
        return []
