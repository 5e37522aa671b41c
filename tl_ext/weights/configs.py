"""From a Hugging Face `quantization_config` to the importers of its layers. What they would misread is refused."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from ..intrinsics.layout.bits import ceil_div
from ..schemes import BLOCK
from .importers import compressed_shape, from_awq, from_compressed_tensors, from_fp8_block, from_gptq, from_scaled
from .packed import PackedWeight

Tensor = torch.Tensor
Importers = dict[str, Callable[..., PackedWeight]]
"""Under the tensor that marks a layer as theirs. Each takes the layer's tensors by name, and `target`."""
Importer = Callable[[str, dict[str, Tensor], str | None], PackedWeight]
"""Takes a layer's name in the checkpoint, its tensors by member name without the bias, and the target."""

MARKS = "qweight", "weight_packed", "weight_scale_inv", "weight_scale"
"""A layer's first decides its importer."""
_OFF: tuple[object, ...] = None, False, {}, []


class _Section:
    """A JSON object that knows its place in the config."""

    def __init__(self, values: object, path: str) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{path} must be a JSON object, not {_short(values)}")
        self.values, self.path = values, path

    def __getitem__(self, key: str) -> "_Section":
        return _Section(self.values.get(key), f"{self.path}.{key}")

    def one_of(self, key: str, *allowed: object, default: object = None) -> Any:
        value = self.values.get(key)
        value = default if value is None else value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(each) and value == each for each in allowed):
            named = " or ".join(repr(each) for each in allowed if each not in ({}, []))
            raise ValueError(f"{self.path}.{key} is {_short(value)}, and tl-ext reads only {named}")
        return value

    def without(self, *keys: str) -> None:
        for key in keys:
            if self.values.get(key) not in _OFF:
                raise ValueError(f"{self.path}.{key} is {_short(self.values[key])}, which tl-ext does not support")

    def group_size(self) -> int:
        size = self.values.get("group_size")
        if type(size) is not int or not (0 < size < 2**31 or size == -1):
            raise ValueError(f"{self.path}.group_size must be a positive integer or -1, not {_short(size)}")
        return size


def _short(value: object) -> str:
    return f"{value!r:.80}"


def settings_of(config: object | None, read: Callable[[str], dict[str, Any] | None]) -> dict[str, Any] | None:
    """One complete `quantization_config`, or None for a plain model. `read` gives a JSON file of the folder."""
    return None if config is None else dict(_Section(config, "quantization_config").values)


def importer_for(settings: object | None) -> Importer:
    """Refuses an unsupported config by the name of its field."""
    importers = {} if settings is None else importers_for(settings)

    def imported(layer: str, tensors: dict[str, Tensor], target: str | None) -> PackedWeight:
        mark = next((mark for mark in MARKS if mark in tensors), "weight")
        if mark not in importers:
            raise ValueError(f"it has a {mark}, which the config's quantization_config does not account for")
        try:
            arguments = inspect.signature(importers[mark]).bind(**tensors, target=target)
        except TypeError as error:
            raise ValueError(f"its tensors, {', '.join(tensors)}, do not fit the config: {error}") from None
        return importers[mark](**arguments.arguments)

    return imported


def importers_for(config: object) -> Importers:
    section = _Section(config, "quantization_config")
    return _METHODS[section.one_of("quant_method", *_METHODS)](section)


def _gptq(config: _Section) -> Importers:
    config.one_of("bits", 4)
    config.one_of("pack_dtype", "int32", default="int32")
    config.without("is_marlin_format", "rotation", "adapter", "activation")
    if config.values.get("dynamic") not in _OFF and any(config["dynamic"].values.values()):
        config.without("dynamic")  # It may leave layers out, but not give some other bits or groups.
    form = config.one_of("checkpoint_format", "gptq", "gptq_v2", default=config.values.get("format") or "gptq")
    config.one_of("format", form, default=form)
    version, size = 1 + (form == "gptq_v2"), config.group_size()
    is_act_order = config.one_of("desc_act", False, True, default=False)
    other_versions_eights = 0x77777777 if version == 2 else 0x88888888 - 2**32

    def layer(
        qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None = None, *, target: str | None
    ) -> PackedWeight:
        if is_act_order and g_idx is None:
            raise ValueError("it has no g_idx, and the config's desc_act needs one")
        weight = from_gptq(qweight, qzeros, scales, g_idx, version=version, group_size=size, target=target)
        if config.values.get("sym") is True and (qzeros == other_versions_eights).all():
            raise ValueError(f"its qzeros are those of version {3 - version}, and the checkpoint_format is {form!r}")
        return weight

    return {"qweight": layer}


def _awq(config: _Section) -> Importers:
    config.one_of("bits", 4)
    for key in ("version", "format", "checkpoint_format"):
        config.one_of(key, "gemm", default="gemm")
    if config.values.get("backend") == "llm-awq":  # It has a packing of its own.
        config.without("backend")
    return {"qweight": partial(from_awq, group_size=config.group_size())}


def _fp8(config: _Section) -> Importers:
    config.one_of("weight_block_size", [BLOCK, BLOCK])
    config.without("weight_scale_semantics")  # GPTQModel's scales divide, under the same name.
    config.one_of("activation_scheme", "dynamic", default="dynamic")
    config.one_of("fmt", "e4m3", default="e4m3")
    config.one_of("expert_dtype", "fp8", default="fp8")
    return {"weight_scale_inv": from_fp8_block}


def _compressed(config: _Section) -> Importers:
    """A layer's tensors say which group of the config it is in, so the groups' patterns are never run."""
    formats = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
    config.one_of("format", *formats, "mixed-precision")
    config.one_of("quantization_status", "compressed", "frozen", default="compressed")
    config.without("kv_cache_scheme", "transform_config", "moe_sparsity_config")
    if config.values.get("sparsity_config") not in _OFF:
        config["sparsity_config"].one_of("format", "dense")
    groups, importers, int4s = config["config_groups"], Importers(), set()
    for group in map(groups.__getitem__, groups.values):
        weights = group["weights"]
        group.one_of("format", None, *formats)
        group.without("output_activations")
        if weights.one_of("num_bits", 4, 8) == 4:
            int4s.add(_compressed_int4(group, weights))
            importers["weight_packed"] = partial(_import_compressed_int4, int4s)
        else:
            _require_w8a8(group, weights)
            importers["weight_scale"] = from_scaled
    return importers


def _compressed_int4(group: _Section, weights: _Section) -> tuple[int, bool, bool]:
    """Its group size, and whether it has zero points and a g_idx."""
    weights.one_of("type", "int", default="int")
    group.without("input_activations")
    size = weights.group_size() if weights.one_of("strategy", "group", "channel", "tensor") == "group" else -1
    is_act_order = weights.one_of("actorder", None, False, "weight", "static", True, "group", "dynamic")
    return size, not weights.one_of("symmetric", True, False, default=True), is_act_order in (True, "group", "dynamic")


def _require_w8a8(group: _Section, weights: _Section) -> None:
    """Ours quantise each token as it comes, so neither a static scale nor a 16-bit activation would be honoured."""
    if group.values.get("input_activations") is None:
        raise ValueError(f"{group.path} has 8-bit weights and 16-bit activations, which tl-ext does not support")
    inputs, kind = group["input_activations"], weights.one_of("type", "int", "float", default="int")
    is_blocked = weights.one_of("strategy", "channel", "tensor", *["block"] * (kind == "float")) == "block"
    inputs.one_of("num_bits", 8)
    inputs.one_of("type", kind, default="int")
    inputs.one_of("dynamic", True, default=False)
    inputs.one_of("strategy", "group" if is_blocked else "token")
    for section in (weights, inputs):
        section.one_of("symmetric", True, default=True)
    if is_blocked:
        weights.one_of("block_structure", [BLOCK, BLOCK])
        inputs.one_of("group_size", BLOCK)


def _import_compressed_int4(
    groups: set[tuple[int, bool, bool]],
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_shape: Tensor,
    weight_zero_point: Tensor | None = None,
    weight_g_idx: Tensor | None = None,
    *,
    target: str | None,
) -> PackedWeight:
    k, count = compressed_shape(weight_shape)[1], weight_scale.shape[-1] if weight_scale.dim() else 1
    sizes = {
        size if count > 1 else -1
        for size, has_zeros, has_index in groups
        if count == (ceil_div(k, size) if size > 0 else 1)
        and (weight_zero_point is not None or not has_zeros)
        and (weight_g_idx is not None or not has_index)
    }
    if len(sizes) != 1:
        raise ValueError(f"{len(sizes)} of the config's groups fit its {count} scales a row, zero points and g_idx")
    tensors = weight_packed, weight_scale, weight_shape, weight_zero_point, weight_g_idx
    return from_compressed_tensors(*tensors, group_size=sizes.pop(), target=target)


_METHODS = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed, "fp8": _fp8}
