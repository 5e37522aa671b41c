"""What the quantisers share."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..intrinsics.isa import E4M3, E4M3FNUZ, INT8, as_dtype
from ..intrinsics.layout import ceil_div
from .ranges import largest_of

LARGEST = {INT8: 127, E4M3: 448, E4M3FNUZ: 224}
"""What a group's largest magnitude is scaled to. Both fp8 formats then get the same bits."""
SMALLEST_MAGNITUDE = 2.0**-100
"""A group of zeros is scaled as if this were its largest."""
_CHUNK_ELEMENTS, _CHUNK_UNIT = 2**24, 128


def require_options(scheme: str, group_size: object, symmetric: bool, unit: str, *sizes: int | None) -> None:
    """For a symmetric scheme with one kind of group. Every scheme takes 128."""
    if not symmetric or group_size not in (128, *sizes):
        raise ValueError(f"{scheme} is symmetric, with a scale for each {unit}; leave out group_size and symmetric")


def chunk_rows(k: int) -> int:
    """How many to take at a time, so that their fp32 copy is small. No block of scales is cut."""
    return _CHUNK_UNIT * max(1, _CHUNK_ELEMENTS // _CHUNK_UNIT // max(1, k))


def by_chunks(function: Callable[[Tensor], tuple[Tensor, ...]], weight: Tensor) -> list[Tensor]:
    """The results of a function of rows, for all of them."""
    return list(map(torch.cat, zip(*map(function, weight.split(chunk_rows(weight.shape[1]))), strict=True)))


def in_blocks(x: Tensor, rows: int, cols: int) -> Tensor:
    """In fp32, as [down, rows, across, cols]. Zeros fill the last ones."""
    down, across = ceil_div(x.shape[0], rows), ceil_div(x.shape[1], cols)
    padding = 0, across * cols - x.shape[1], 0, down * rows - x.shape[0]
    return functional.pad(x.float(), padding).reshape(down, rows, across, cols)


def divided(x: Tensor, by: float) -> Tensor:
    """On a GPU, torch would multiply by a number's reciprocal."""
    return x / x.new_full((), by)


def to_8bit(x: Tensor, block: tuple[int, int], dtype: torch.dtype, least: float = 0) -> tuple[Tensor, Tensor]:
    """A matrix and its blocks' scales, by the rule that the kernels apply to an activation."""
    blocks = in_blocks(x, *block)
    largest = blocks.abs().amax((1, 3), keepdim=True).clamp(min=SMALLEST_MAGNITUDE)
    scales = divided(largest, LARGEST[as_dtype(dtype)]).clamp(min=least)
    values = (blocks / scales).flatten(2).flatten(0, 1)[: x.shape[0], : x.shape[1]]
    return (values.round() if dtype == torch.int8 else values).to(dtype).contiguous(), scales[:, 0, :, 0]


def weight_to_8bit(
    weight: Tensor, block: int, dtype: torch.dtype, scheme: str, least: float = 0
) -> tuple[Tensor, Tensor]:
    """With a scale for each square block or, for 0, for each row, of at `least` that size."""
    n, k = weight.shape
    if n * k and not weight.is_meta and 0 < float(largest_of(weight)) < SMALLEST_MAGNITUDE:
        raise ValueError(f"the weight underflows {scheme}: all of it is under 2^-100; rescale it")
    rounded = partial(to_8bit, block=(block or 1, block or max(1, k)), dtype=dtype, least=least)
    values, scales = by_chunks(rounded, weight)
    return values, scales if block else scales[:, 0] if k else scales.new_ones(n)
