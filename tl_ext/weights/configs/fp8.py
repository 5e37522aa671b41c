"""The `quant_method` "fp8". transformers has its own names for the scales that AutoFP8 and vLLM know."""

import torch

from ...formats.blocks import BLOCK
from .. import checkpoint as check
from ..importers.scaled import E4M3, block_scales, from_8bit, require_values
from ..packed import PackedWeight
from .section import Importers, Section

Tensor = torch.Tensor


def importers(config: Section) -> Importers:
    is_blocked = config.one_of("weight_block_size", [BLOCK, BLOCK], None) is not None
    config.without("weight_scale_semantics")  # GPTQModel's scales divide, under the same name.
    activations = config.one_of("activation_scheme", "dynamic", "static", default="dynamic")
    config.one_of("fmt", "e4m3", default="e4m3")
    config.one_of("expert_dtype", "fp8", default="fp8")
    has_exponents = config.one_of("scale_fmt", "float", "ue8m0", default="float") == "ue8m0"

    def imported(
        layer: str,
        target: str | None,
        /,
        weight: Tensor,
        weight_scale: Tensor | None = None,
        weight_scale_inv: Tensor | None = None,
        input_scale: Tensor | None = None,
        activation_scale: Tensor | None = None,
    ) -> PackedWeight:
        name, scale = _the_one(weight_scale=weight_scale, weight_scale_inv=weight_scale_inv)
        require_values(weight, E4M3, **{name: scale})
        if has_exponents and scale.dtype == torch.uint8:
            scale = scale.view(torch.float8_e8m0fnu)
        scales = block_scales(weight, name, scale) if is_blocked else check.one_scale(name, scale).expand(len(weight))
        static = None
        if activations == "static":
            static = check.divisor(*_the_one(input_scale=input_scale, activation_scale=activation_scale))
        elif input_scale is not None or activation_scale is not None:
            raise ValueError("it has an input_scale or activation_scale, and the config's activation_scheme is dynamic")
        return from_8bit(weight, scales, torch.bfloat16, target, input_scale=static)

    return {"weight_scale_inv": imported, "weight_scale": imported}


def _the_one(**spellings: Tensor | None) -> tuple[str, Tensor]:
    found = [(name, tensor) for name, tensor in spellings.items() if tensor is not None]
    if len(found) != 1:
        raise ValueError(f"the config gives it one of {' and '.join(spellings)}, and it has {len(found)}")
    return found[0]
