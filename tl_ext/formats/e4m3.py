"""Moves a weight between the two kinds of e4m3, exactly."""

import torch
from torch import Tensor
from torch.nn import functional

_SIGN = 0x80


def converted(values: Tensor, scales: Tensor, dtype: torch.dtype, block: int) -> tuple[Tensor, Tensor]:
    """The same bits mean half as much in e4m3fnuz as in e4m3fn, whose -0 is its NaN, and whose NaN is its largest."""
    if values.dtype == dtype:
        return values, scales
    bits = values.view(torch.uint8)
    if dtype == torch.float8_e4m3fnuz:
        return bits.masked_fill(bits == _SIGN, 0).view(dtype), scales * 2
    if bits.is_meta or not (bits | _SIGN == 0xFF).any():
        return bits.view(dtype), scales / 2
    # The rows or blocks that reach 240 keep their scales, and are converted by value.
    (n, k), full = values.shape, (bits | _SIGN == 0xFF)
    rows, cols = block or 1, block or k
    blocks = functional.pad(full, (0, -k % cols, 0, -n % rows)).unflatten(1, (-1, cols)).unflatten(0, (-1, rows))
    by_value = blocks.any(3).any(1)
    exact = values.half() * (2 - by_value.half()).repeat_interleave(rows, 0).repeat_interleave(cols, 1)[:n, :k]
    if not torch.equal((rounded := exact.to(dtype)).half(), exact):
        raise ValueError(
            "this e4m3fnuz weight has both ±240 and odd multiples of 2^-10 under one scale, which e4m3fn cannot hold; "
            "import it with target='gfx942', and call tl_ext.quantize on its unpack(torch.float32) for this target"
        )
    return rounded, scales.where(by_value.view(scales.shape), scales / 2)
