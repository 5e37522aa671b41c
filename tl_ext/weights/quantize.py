"""Makes quantised weights: from a plain one, or from the parts that a checkpoint holds."""

from dataclasses import replace

import torch
from torch import Tensor

from ..formats import GroupSize, Header, Parts, format_named
from ..formats.ranges import largest_of
from ..intrinsics.isa import BF16
from .encoding import encoded
from .joining import cat, stack_of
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
    With an `input_scale`, a w8a8 scheme quantises every x by that number. Experts may each have one.
    """
    require_plain(weight, gated)
    format = format_named(scheme)
    if weight.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"quantize takes a float16, bfloat16 or float32 weight, not {weight.dtype}")
    require_flag("symmetric", symmetric)
    size = format.groups[0] or None if group_size == "auto" else group_size
    format.operand_on(chosen := target_of(weight, target), BF16)
    if input_scale is not None and not format.quantizes_x:
        raise ValueError(f"input_scale is for a scheme that quantises x, which {scheme} does not")
    experts = len(weight) if weight.dim() == 3 else 1
    statics = [None] * experts if input_scale is None else _static_scales(input_scale, experts).to(weight.device)
    if weight.numel() and not weight.is_meta and not largest_of(weight.detach()).isfinite():
        raise ValueError("the weight holds an infinity or a NaN, which no scale can cover")

    def quantised(matrix: Tensor, static: Tensor | None, gated: bool = gated) -> PackedWeight:
        parts, header = format.quantize(matrix, chosen, size, symmetric)
        if gated and header.n // 2 % header.format.slice_unit(parts, header, 0):  # Each half needs blocks of its own.
            return cat([quantised(half, static, False) for half in matrix.chunk(2)], gated=True)
        return from_parts(parts._replace(input_scale=static), replace(header, static=static is not None), target, gated)

    weight = weight.detach()
    return stack_of(experts, map(quantised, weight, statics)) if weight.dim() == 3 else quantised(weight, statics[0])


def _static_scales(given: object, experts: int) -> Tensor:
    if isinstance(given, int | float) and not isinstance(given, bool):
        given = torch.tensor(given, dtype=torch.float64, device="cpu")
    if not isinstance(given, Tensor) or given.is_meta or given.numel() not in (1, experts):
        raise TypeError(f"input_scale must be one number, or one for each expert, not {given!r:.80}")
    scales = given.detach().float().flatten()
    if not ((scales > 0) & (scales < 2.0**126)).all():
        raise ValueError(f"input_scale must be positive and under 2^126, not {given.tolist()!r:.80}")
    return scales.expand(experts)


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
