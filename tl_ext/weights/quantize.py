"""Makes quantised weights: from a plain one, or from the parts that a checkpoint holds."""

from dataclasses import replace

import torch
from torch import Tensor

from ..formats import GroupSize, Header, Parts, format_named
from ..formats.ranges import largest_of
from ..intrinsics.isa import BF16
from .encoding import encoded
from .joining import cat, stack
from .packed import PackedWeight, require_flag, require_halves, require_plain, target_of


def quantize(
    weight: Tensor,
    scheme: str,
    *,
    group_size: GroupSize = "auto",
    symmetric: bool = True,
    input_scale: float | Tensor | None = None,
    gated: bool = False,
    target: str | None = None,
) -> PackedWeight:
    """Rounds an [N, K] or [E, N, K] weight to a scheme's values, and packs it as `pack` does.

    An integer weight-only scheme has groups of 32, 64 or 128 columns, or of a whole row for None or -1.
    With an `input_scale`, a w8a8 scheme quantises every x by that number.
    """
    require_plain(weight, gated)
    format = format_named(scheme)
    if weight.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"quantize takes a float16, bfloat16 or float32 weight, not {weight.dtype}")
    require_flag("symmetric", symmetric)
    format.operand_on(chosen := target_of(weight, target), BF16)
    if input_scale is not None and not format.quantizes_x:
        raise ValueError(f"input_scale is for a scheme that quantises x, which {scheme} does not")
    static = None if input_scale is None else _static_scale(input_scale).to(weight.device)
    if weight.numel() and not weight.is_meta and not largest_of(weight.detach()).isfinite():
        raise ValueError("the weight holds an infinity or a NaN, which no scale can cover")

    def quantised(matrix: Tensor, gated: bool) -> PackedWeight:
        parts, header = format.quantize(matrix, chosen, group_size, symmetric)
        if gated and header.n // 2 % header.format.slice_unit(parts, header, 0):  # Each half needs blocks of its own.
            return cat([quantised(half, False) for half in matrix.chunk(2)], gated=True)
        return from_parts(parts._replace(input_scale=static), replace(header, static=static is not None), target, gated)

    weight = weight.detach()
    return stack(quantised(each, gated) for each in weight) if weight.dim() == 3 else quantised(weight, gated)


def _static_scale(given: object) -> Tensor:
    is_one = (
        given.numel() == 1 and given.is_floating_point() if isinstance(given, Tensor) else type(given) in (int, float)
    )
    if not is_one:
        raise TypeError(f"input_scale must be one number, not {given!r:.80}")
    scale = torch.as_tensor(given, dtype=torch.float32, device="cpu").detach().reshape(())
    if not 0 < scale < 2.0**126:
        raise ValueError(f"input_scale must be positive and under 2^126, not {float(scale):.3g}")
    return scale


def from_parts(parts: Parts, header: Header, target: str | None, gated: bool = False) -> PackedWeight:
    """Of one matrix, which has the gate's rows and then up's if it is `gated`."""
    require_halves(header.n, gated)
    header, halves = header.on(target_of(parts.values, target)), [parts]
    if gated:
        n = header.n // 2
        halves = [header.format.sliced(parts, header, 0, slice(top, top + n))[0] for top in (0, n)]
        header = replace(header, n=n).with_up()
    with torch.no_grad():
        return PackedWeight(encoded(halves, header), header.text)
