"""From a config to a model's class: one of transformers' own, never code that a checkpoint names."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_module_registration_hook

MOST_COUNT = 2**16
"""Of a config's layers, experts or labels, for each of which transformers makes an entry of a list."""
_COUNTS = re.compile(r"(layers?|depth|blocks|experts|labels)$")
_NAME_FILES = "auto_map", "configuration_files"


def class_and_config(values: dict[str, Any]) -> tuple[Any, Any]:
    names = values.get("architectures")
    name = names[0] if isinstance(names, list) and names else None
    if (kind := _model_named(name)) is None:
        raise ValueError(f"the config's architectures is {names!r:.80}, which names no model of transformers")
    with _making(kind):
        config = _config(values)
        return _in_family(kind, type(config)), config


def require_model(kind: Any, config: Any, tensors: int) -> None:
    """It makes one on the meta device, and gives up once that has far more modules than the checkpoint has tensors."""
    thread, modules, most = threading.get_ident(), count(), 4096 + 8 * tensors

    def bound(*_: object) -> None:
        if threading.get_ident() == thread and next(modules) > most:
            raise ValueError(f"it asks for over {most} modules, and the checkpoint has {tensors} tensors")

    with _making(kind), torch.device("meta"), register_module_module_registration_hook(bound):
        kind(deepcopy(config))


@contextmanager
def _making(kind: type) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each model checks its config in its own way, or not at all.
        raise ValueError(f"transformers cannot make a {kind.__name__} from this config: {error!r:.600}") from error


def _model_named(name: object) -> Any:
    is_exported = name in transformers.__all__  # type: ignore[attr-defined]  # Its dir() takes 0.3 s.
    kind = getattr(transformers, str(name), None) if is_exported else None
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) and kind.config_class
    return kind if is_model else None


def _config(values: dict[str, Any]) -> Any:
    """Only from a file does transformers choose the config's class, and decode its infinities."""
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_vetted(values)))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _vetted(value: Any, name: str = "") -> Any:
    """Without an `attn_implementation` or its like, which may name code on the hub."""
    if isinstance(value, int) and value > MOST_COUNT and _COUNTS.search(name):
        raise ValueError(f"{name} may be {MOST_COUNT}, and is {value}")
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if "_implementation" not in key and key not in _NAME_FILES)
    return {key: _vetted(value[key], key) for key in kept}


def _in_family(kind: Any, config_class: type) -> Any:
    """The config decides the family, as it does for transformers: a Mistral with `layer_types` is a Ministral."""
    named, family = (each.__name__.removesuffix("Config") for each in (kind.config_class, config_class))
    found = _model_named(kind.__name__.replace(named, family, 1))
    if getattr(found, "config_class", None) is not config_class:
        raise ValueError(f"its model_type asks for a {family} model")
    return found
