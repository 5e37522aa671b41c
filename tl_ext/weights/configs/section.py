"""A config's fields, each refused by its name."""

from collections.abc import Callable, Mapping
from typing import Any

from ..packed import PackedWeight

Importers = dict[str, Callable[..., PackedWeight]]
"""Under the tensor that marks a layer as theirs. Each takes the layer's name, the target, and its tensors by name."""
OFF: tuple[object, ...] = None, False, {}, []


class Section:
    """A JSON object that knows its place in the config."""

    def __init__(self, values: object, path: str = "quantization_config") -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{path} must be a JSON object, not {short(values)}")
        self.values, self.path = values, path

    def __getitem__(self, key: str) -> "Section":
        return Section(self.values.get(key), f"{self.path}.{key:.80}")

    def has(self, key: str) -> bool:
        return self.values.get(key) not in OFF

    def one_of(self, key: str, *allowed: object, default: object = None) -> Any:
        value = self.values.get(key)
        value = default if value is None else value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(each) and value == each for each in allowed):
            named = " or ".join(repr(each) for each in allowed)
            raise ValueError(f"{self.path}.{key} is {short(value)}, and tl-ext reads only {named}")
        return value

    def without(self, *keys: str) -> None:
        for key in filter(self.has, keys):
            raise ValueError(f"{self.path}.{key} is {short(self.values[key])}, which tl-ext does not support")

    def group_size(self) -> int:
        size = self.values.get("group_size")
        if type(size) is not int or not (0 < size < 2**31 or size == -1):
            raise ValueError(f"{self.path}.group_size must be a positive integer or -1, not {short(size)}")
        return size


def short(value: object) -> str:
    return f"{value!r:.80}"
