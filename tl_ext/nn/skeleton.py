"""From a config to a model on the meta device: one of transformers' own, never code that a checkpoint names."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

_NAME_FILES = "auto_map", "configuration_files"


def skeleton_for(values: dict[str, Any]) -> Any:
    names = values.get("architectures")
    name = names[0] if isinstance(names, list) and names else None
    if (kind := _model_named(name)) is None:
        raise ValueError(f"the config's architectures is {names!r:.80}, which names no model of transformers")
    try:
        config = _config(values)
        with torch.device("meta"):
            return _in_family(kind, type(config))(config)
    except Exception as error:  # Each model checks its config in its own way, or not at all.
        raise ValueError(f"transformers cannot make a {name} from this config: {error!r:.600}") from error


def _model_named(name: object) -> Any:
    import transformers

    kind = getattr(transformers, name, None) if isinstance(name, str) and name in dir(transformers) else None
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) and kind.config_class
    return kind if is_model else None


def _config(values: dict[str, Any]) -> Any:
    """Only from a file does transformers choose the config's class, and decode its infinities."""
    import transformers

    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_without_code(values)))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _without_code(value: Any) -> Any:
    """An `attn_implementation` or its like may name code on the hub."""
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if "_implementation" not in key and key not in _NAME_FILES)
    return {key: _without_code(value[key]) for key in kept}


def _in_family(kind: Any, config_class: type) -> Any:
    """The config decides the family, as it does for transformers: a Mistral with `layer_types` is a Ministral."""
    named, family = (each.__name__.removesuffix("Config") for each in (kind.config_class, config_class))
    found = _model_named(kind.__name__.replace(named, family, 1))
    if getattr(found, "config_class", None) is not config_class:
        raise ValueError(f"its model_type asks for a {family} model")
    return found
