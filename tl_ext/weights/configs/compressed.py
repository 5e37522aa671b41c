"""The `quant_method` "compressed-tensors"."""

from functools import partial

import torch

from ...formats.fp8_block import BLOCK
from ..checkpoint import group_count
from ..importers import compressed_shape, from_compressed_tensors, from_scaled
from ..packed import PackedWeight
from .section import Importers, Section

Tensor = torch.Tensor


def importers(config: Section) -> Importers:
    """A layer's tensors say which group of the config it is in, so the groups' patterns are never run."""
    formats = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
    config.one_of("format", *formats, "mixed-precision")
    config.one_of("quantization_status", "compressed", "frozen", default="compressed")
    config.without("kv_cache_scheme", "transform_config", "moe_sparsity_config")
    if config.has("sparsity_config"):
        config["sparsity_config"].one_of("format", "dense")
    groups, found, int4s = config["config_groups"], Importers(), set()
    for group in map(groups.__getitem__, groups.values):
        weights = group["weights"]
        group.one_of("format", None, *formats)
        group.without("output_activations")
        weights.without("sub_block_structure", "scale_block_structure")
        if weights.one_of("num_bits", 4, 8) == 4:
            int4s.add(_int4(group, weights))
            found["weight_packed"] = partial(_import_int4, int4s)
        else:
            _require_w8a8(group, weights)
            found["weight_scale"] = _import_w8a8
    return found


def _int4(group: Section, weights: Section) -> tuple[int, bool, bool]:
    """Its group size, and whether it has zero points and a g_idx."""
    weights.one_of("type", "int", default="int")
    group.one_of("format", None, "pack-quantized")  # Unpacked, its layers would pass for 8-bit ones.
    group.without("input_activations")
    size = weights.group_size() if weights.one_of("strategy", "group", "channel", "tensor") == "group" else -1
    is_act_order = weights.one_of("actorder", None, False, "weight", "static", True, "group", "dynamic")
    return size, not weights.one_of("symmetric", True, False, default=True), is_act_order in (True, "group", "dynamic")


def _require_w8a8(group: Section, weights: Section) -> None:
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


def _import_w8a8(layer: str, target: str | None, /, weight: Tensor, weight_scale: Tensor) -> PackedWeight:
    return from_scaled(weight, weight_scale, target=target)


def _import_int4(
    groups: set[tuple[int, bool, bool]],
    layer: str,
    target: str | None,
    /,
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_shape: Tensor,
    weight_zero_point: Tensor | None = None,
    weight_g_idx: Tensor | None = None,
) -> PackedWeight:
    k, count = compressed_shape(weight_shape)[1], weight_scale.shape[-1] if weight_scale.dim() else 1
    sizes = {
        size if count > 1 else -1
        for size, has_zeros, has_index in groups
        if count == group_count(k, size)
        and (weight_zero_point is not None or not has_zeros)
        and (weight_g_idx is not None or not has_index)
    }
    if len(sizes) != 1:
        raise ValueError(f"{len(sizes)} of the config's groups fit its {count} scales a row, zero points and g_idx")
    tensors = weight_packed, weight_scale, weight_shape, weight_zero_point, weight_g_idx
    return from_compressed_tensors(*tensors, group_size=sizes.pop(), target=target)
