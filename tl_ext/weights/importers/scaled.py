"""int8 and fp8 values, with a scale for the tensor, for each row or for each block."""

import torch

from ...formats.blocks import BLOCK
from ...formats.fp8 import WeightOnlyFp8
from ...formats.fp8_block import Fp8Block
from ...formats.w8a8 import Fp8, Int8
from ...intrinsics.layout import ceil_div
from .. import checkpoint as check
from ..encoding import decoded
from ..header import parse
from ..joining import cat, stack_of
from ..packed import PackedWeight, target_of
from ..quantize import from_parts

Tensor = torch.Tensor
E4M3 = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def from_8bit(
    values: Tensor,
    scales: Tensor,
    dtype: torch.dtype,
    target: str | None,
    *,
    input_scale: Tensor | None = None,
    weight_only: bool = False,
) -> PackedWeight:
    """The fp32 scales are [N], or one for each block. fp8 is `weight_only` wherever the target cannot multiply it."""
    if values.dtype in E4M3 and (weight_only or not Fp8.runs_on(target_of(values, target))):
        return from_parts(*WeightOnlyFp8.from_tensors(values, scales, dtype), target)
    format = Int8 if values.dtype == torch.int8 else Fp8 if scales.dim() == 1 else Fp8Block
    return from_parts(*format.from_tensors(values, scales, dtype, input_scale), target)


def runnable(weight: PackedWeight, target: str | None) -> PackedWeight:
    """A saved weight as it is or, if it is fp8 and the target has none, with the same values for a 16-bit x."""
    header = parse(weight._header)
    if not isinstance(header.format, Fp8) or Fp8.runs_on(target_of(weight._data, target)):
        return weight
    if header.experts:
        return stack_of(header.experts, (runnable(weight[each], target) for each in range(header.experts)))
    halves = (from_8bit(parts.values, parts.scales, weight.dtype, target) for parts in decoded(weight._data, header))
    return cat(halves, gated=weight.gated)


def from_fp8_block(weight: Tensor, weight_scale_inv: Tensor, *, target: str | None = None) -> PackedWeight:
    """An e4m3 [N, K] weight with a scale for each block of 128 by 128. The scale multiplies, despite its name."""
    require_values(weight, E4M3, weight_scale_inv=weight_scale_inv)
    scales, top = block_scales(weight, "weight_scale_inv", weight_scale_inv), torch.finfo(weight.dtype).max
    if scales.min() > top and weight.float().abs().max() == top:
        raise ValueError(
            f"weight_scale_inv is above {top:g} in every block, as GPTQModel's is, which divides; pass its reciprocal"
        )
    return from_8bit(weight.detach(), scales, torch.bfloat16, target)


def require_values(weight: Tensor, dtypes: tuple[torch.dtype, ...], **scales: Tensor) -> None:
    check.tensors({"weight": weight, **scales})
    check.unshuffled(weight=weight, **scales)
    check.matrix("weight", weight, dtypes)
    check.no_nan("weight", weight)


def blocks_of(weight: Tensor) -> tuple[int, ...]:
    return tuple(ceil_div(extent, BLOCK) for extent in weight.shape)


def block_scales(weight: Tensor, name: str, scale: Tensor) -> Tensor:
    meaning = f"one scale for each block of {BLOCK} by {BLOCK} in a weight of {list(weight.shape)}"
    check.shape(name, scale, blocks_of(weight), meaning)
    return check.fp32_scales(name, scale)


def scales_by_shape(weight: Tensor, name: str, scale: Tensor) -> Tensor:
    """As `from_8bit` takes them."""
    n, scales = len(weight), check.fp32_scales(name, scale)
    blocks = blocks_of(weight) if weight.dtype in E4M3 else None
    if scales.shape == blocks:
        return scales
    if scales.shape not in ((), (1,), (1, 1), (n,), (n, 1)):
        for_blocks = f", or {list(blocks)} for blocks of {BLOCK} by {BLOCK}" if blocks else ""
        raise ValueError(
            f"{name} is {list(scale.shape)}; for this {weight.dtype} weight of {list(weight.shape)}, "
            f"pass one number, [{n}] or [{n}, 1] for its rows{for_blocks}"
        )
    return scales.flatten().expand(n)
