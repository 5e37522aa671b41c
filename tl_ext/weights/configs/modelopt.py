"""NVIDIA's Model Optimizer. A layer's tensors say which of the config's algorithms it has."""

import torch

from .. import checkpoint as check
from ..importers.fp4 import NV_BLOCK, nvfp4_layer
from ..importers.scaled import E4M3, from_8bit, require_values, scales_by_shape
from ..packed import PackedWeight
from .section import Importers, Section

Tensor = torch.Tensor
_NVFP4, _FP8 = ("nvfp4", "w4a16_nvfp4"), ("fp8", "fp8_per_channel_per_token")


def importers(config: Section) -> Importers:
    """With no algorithm, only the KV cache is quantised."""
    sections = [config]
    if config.one_of("quant_algo", *_NVFP4, *_FP8, "mixed_precision", None) == "mixed_precision":
        sections = list(map((layers := config["quantized_layers"]).__getitem__, layers.values))
    elif not config.has("quant_algo"):
        return {}
    algorithms = set(map(_algorithm, sections))

    def imported(
        layer: str,
        target: str | None,
        /,
        weight: Tensor,
        weight_scale: Tensor,
        weight_scale_2: Tensor | None = None,
        input_scale: Tensor | None = None,
    ) -> PackedWeight:
        if algorithms.isdisjoint(_FP8 if weight_scale_2 is None else _NVFP4):
            has = "no" if weight_scale_2 is None else "a"
            raise ValueError(f"it has {has} weight_scale_2, which does not fit the config's quant_algo")
        if weight_scale_2 is None:
            return _import_fp8(weight, weight_scale, input_scale, target)
        return nvfp4_layer({"weight": weight, "weight_scale": weight_scale, "weight_scale_2": weight_scale_2}, target)

    return {"weight_scale": imported}


def _algorithm(section: Section) -> str:
    algorithm: str = section.one_of("quant_algo", *_NVFP4, *_FP8)
    section.without("pre_quant_scale", "has_zero_point")
    if algorithm in _NVFP4:
        section.one_of("group_size", NV_BLOCK, default=NV_BLOCK)
    return algorithm


def _import_fp8(weight: Tensor, weight_scale: Tensor, input_scale: Tensor | None, target: str | None) -> PackedWeight:
    """A layer with one scale has static activations, unless their quantiser was off."""
    require_values(weight, E4M3, weight_scale=weight_scale)
    scales = scales_by_shape(weight, "weight_scale", weight_scale)
    static = None if input_scale is None else check.divisor("input_scale", input_scale)
    weight_only = static is None and weight_scale.numel() == 1
    return from_8bit(weight, scales, torch.bfloat16, target, input_scale=static, weight_only=weight_only)
