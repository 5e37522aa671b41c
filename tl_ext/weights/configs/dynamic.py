"""The settings that GPTQ and AWQ share, which GPTQModel's `dynamic` may override for some layers."""

import json
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..checkpoint import group_count
from .section import Section

MOST_SECONDS = 5
"""For matching one layer's name."""
_FIRST_MATCH = """
import json, re, sys
name, patterns = json.load(sys.stdin)
print(next((index for index, pattern in enumerate(patterns) if re.match(pattern, name)), -1))
"""


class LayerSettings:
    """A layer's tensors nearly always decide its settings. Only when they do not is its name matched."""

    def __init__(self, config: Section, bits: tuple[int, ...], check_packing: Callable[[Section], object]) -> None:
        def read(section: Section) -> dict[str, Any]:
            check_packing(section)
            return _settings(section, bits)

        self.default, self.path = read(config), f"{config.path}.dynamic"
        entries = Section(config.values.get("dynamic") or {}, self.path)
        self.overrides: dict[str, dict[str, Any] | None] = {
            pattern: None for pattern in entries.values if pattern.startswith("-:")
        }
        for pattern in entries.values:  # Exclusions come first, and then the first match counts.
            if pattern not in self.overrides:
                entry = entries[pattern] if entries.has(pattern) else config
                self.overrides[pattern] = read(Section({**config.values, **entry.values}, entry.path))
        every = self.default, *filter(None, self.overrides.values())
        self.choices = {key: {settings[key] for settings in every} for key in self.default}

    def is_on(self, key: str, layer: str) -> bool:
        return bool(self._decided(key, self.choices[key], layer))

    def group_size(self, layer: str, k: int, scales: torch.Tensor, *, has_index: bool = False) -> int:
        """Where there is one group, or a g_idx, all sizes that fit read alike."""
        sizes = {size for size in self.choices["group_size"] if group_count(k, size) == rows(scales)}
        if sizes and (has_index or rows(scales) == 1):
            return int(max(sizes, key=lambda size: k if size == -1 else size))
        return self._decided("group_size", sizes or self.choices["group_size"], layer)

    def _decided(self, key: str, choices: set[int], layer: str) -> int:
        return min(choices) if len(choices) == 1 else int(self._matched(layer)[key])

    def _matched(self, layer: str) -> dict[str, Any]:
        """The patterns are a stranger's, and only a process can be stopped in the middle of a match."""
        patterns = [key[2:] if key.startswith(("+:", "-:")) else key for key in self.overrides]
        command = sys.executable, "-I", "-S", "-Werror", "-c", _FIRST_MATCH
        needs = f"its tensors leave its settings to the patterns of {self.path}"
        try:
            run = subprocess.run(
                command,
                input=json.dumps([layer, patterns]),
                capture_output=True,
                text=True,
                timeout=MOST_SECONDS,
                check=True,
            )
        except subprocess.TimeoutExpired:
            raise ValueError(f"{needs}, which take over {MOST_SECONDS} s to match; simplify them") from None
        except subprocess.CalledProcessError as error:
            cause = error.stderr.strip().rpartition("\n")[2]
            raise ValueError(f"{needs}, which Python's re does not take: {cause:.200}") from None
        if (settings := [*self.overrides.values(), self.default][int(run.stdout)]) is None:
            raise ValueError(f"{needs}, which say that it is not quantised")
        return settings


def _settings(config: Section, bits: tuple[int, ...]) -> dict[str, Any]:
    width = config.one_of("bits", *bits)
    config.one_of("pack_dtype", "int32", default="int32")
    config.without("rotation", "adapter", "activation", "rotation_config")  # The last is auto-round's.
    config.one_of("act_bits", 16, 32, default=16)
    flags = {key: config.one_of(key, False, True, default=False) for key in ("desc_act", "sym")}
    return {"bits": width, "group_size": config.group_size(), **flags}


def rows(tensor: torch.Tensor) -> int:
    """Its shape is not checked yet."""
    return len(tensor) if tensor.dim() else 1
