"""The `quant_method` "fp8"."""

import torch

from ...formats.fp8_block import BLOCK
from ..importers import block_scales, from_8bit
from ..packed import PackedWeight
from .section import Importers, Section

Tensor = torch.Tensor


def importers(config: Section) -> Importers:
    config.one_of("weight_block_size", [BLOCK, BLOCK])
    config.without("weight_scale_semantics")  # GPTQModel's scales divide, under the same name.
    config.one_of("activation_scheme", "dynamic", default="dynamic")
    config.one_of("fmt", "e4m3", default="e4m3")
    config.one_of("expert_dtype", "fp8", default="fp8")
    has_exponents = config.one_of("scale_fmt", "float", "ue8m0", default="float") == "ue8m0"

    def imported(layer: str, target: str | None, /, weight: Tensor, weight_scale_inv: Tensor) -> PackedWeight:
        if has_exponents and weight_scale_inv.dtype == torch.uint8:
            weight_scale_inv = weight_scale_inv.view(torch.float8_e8m0fnu)
        return from_8bit(weight, block_scales(weight, weight_scale_inv), torch.bfloat16, target)

    return {"weight_scale_inv": imported}
