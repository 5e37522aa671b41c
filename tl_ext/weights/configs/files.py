"""Joins config.json's settings with those in the quantisers' own files."""

from collections.abc import Callable
from typing import Any

from .section import OFF, Section, short

_SIDE_FILES = "quantize_config.json", "quant_config.json"
"""In the order that GPTQModel and AutoGPTQ try them."""
_COPY = "quantization_config.json"
"""auto-round's copy of config.json's settings, which it never prefers to them."""
_MODELOPT = "hf_quant_config.json"
_WITH_SIDE_FILES = None, "gptq", "awq", "fp8", "modelopt"
_SYNONYMS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "method": "quant_method"}
_MUST_AGREE = {"quant_method", "bits", "group_size", "format", "checkpoint_format", "version", "pack_dtype", "dynamic"}
_MUST_AGREE |= {"weight_block_size", "activation_scheme", "fmt", "scale_fmt", "act_bits", "quant_algo"}
_BY_MODELOPT = {"quant_method": "modelopt"}
_OF_AWQ = {"zero_point", "version", "w_bit", "q_group_size"}
_OF_GPTQ = {"desc_act", "damp_percent"}


def settings_of(config: object | None, read: Callable[[str], dict[str, Any] | None]) -> dict[str, Any] | None:
    """One complete `quantization_config`, or None for a plain model. `read` gives a JSON file of the folder.

    Of the fields that need not agree, the first that is set counts. So a side file gives `dynamic` its order, which
    transformers loses by sorting config.json.
    """
    own = {} if config is None else _flattened(Section(config))
    if _folded(own.get("quant_method")) not in _WITH_SIDE_FILES:
        return own
    files = {name: values for name in (*_SIDE_FILES, *[_COPY] * (config is None)) if (values := read(name))}
    if _folded(own.get("quant_method")) in (None, "modelopt") and (values := read(_MODELOPT)):
        files[_MODELOPT] = _flattened(Section(values, f"the quantization_config in {_MODELOPT}")) | _BY_MODELOPT
    if config is None and not files:
        return None
    settings: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for file, values in (files | {"config.json": own}).items():
        for spelling, value in values.items():
            key = _SYNONYMS.get(spelling, spelling)
            if settings.get(key) in OFF:
                settings[key], origins[key] = value, file
            elif key in _MUST_AGREE and value not in OFF and _folded(value) != _folded(settings[key]):
                raise ValueError(
                    f"quantization_config.{key} is {short(settings[key])} in {origins[key]}, and {short(value)} in "
                    f"{file}; correct the one that does not describe these weights"
                )
    if settings.get("quant_method") is None and "bits" in settings:
        settings["quant_method"] = _method({key for values in (own, *files.values()) for key in values})
    return settings


def _flattened(config: Section) -> dict[str, Any]:
    """ModelOpt nests its settings in its own file, which some copy to config.json, and has not always named itself."""
    values = dict(config.values)
    if values.get("quant_method") not in (None, "modelopt", "modelopt_fp4", "modelopt_mixed"):
        return values
    if config.has("quantization"):
        values |= config["quantization"].values
    return values | _BY_MODELOPT if "quant_algo" in values else values


def _folded(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _method(keys: set[str]) -> str:
    """Older files name none. The two packings have different shapes, so a wrong guess cannot load."""
    return "awq" if "zero_point" in keys or (keys & _OF_AWQ and not keys & _OF_GPTQ) else "gptq"
