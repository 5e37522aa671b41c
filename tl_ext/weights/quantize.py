"""Makes quantised weights: from a plain one, or from the parts that a checkpoint holds."""

import torch
from torch import Tensor

from ..formats import Header, Parts, format_named
from ..formats.ranges import largest_of
from ..intrinsics.isa import BF16
from .packed import PackedWeight, require_plain, target_of


def quantize(
    weight: Tensor, scheme: str, *, group_size: int | None = 128, symmetric: bool = True, target: str | None = None
) -> PackedWeight:
    """Rounds an [N, K] weight to the nearest values of a scheme, and packs it.

    `group_size` and `symmetric` are for "w4a16". A group is 32, 64 or 128 columns, or a whole row for None or -1.
    """
    require_plain(weight)
    format = format_named(scheme)
    if weight.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"quantize takes a float16, bfloat16 or float32 weight, not {weight.dtype}")
    if type(symmetric) is not bool:
        raise TypeError(f"symmetric must be True or False, not {symmetric!r}")
    format.operand_on(chosen := target_of(weight, target), BF16)
    if weight.numel() and not weight.is_meta and not largest_of(weight.detach()).isfinite():
        raise ValueError("the weight holds an infinity or a NaN, which no scale can cover")
    return from_parts(*format.quantize(weight.detach(), chosen, group_size, symmetric), target)


def from_parts(parts: Parts, header: Header, target: str | None) -> PackedWeight:
    header = header.on(target_of(parts.values, target))
    with torch.no_grad():
        return PackedWeight(header.format.encode(parts, header), header.text)
