"""Makes quantised weights: from a plain one, or from the parts that a checkpoint holds."""

from dataclasses import replace
from math import isfinite

import torch
from torch.nn import functional

from ..intrinsics.isa.dtypes import INT8, as_dtype
from ..intrinsics.layout.bits import ceil_div
from ..schemes import BLOCK, GROUPS, LARGE_SCALE, LARGEST, SMALLEST_MAGNITUDE, operand_on, require_scheme
from .encoding import Parts, encoded
from .header import INT4, VERSION, QuantisedHeader
from .packed import PackedWeight, require_plain, target_of
from .ranges import largest_of

Tensor = torch.Tensor
MOST_INT8_COLUMNS = 2**17 - 1
"""Their sum cannot leave an int32."""
_CHUNK_ELEMENTS = 2**24


def quantize(
    weight: Tensor, scheme: str, *, group_size: int | None = 128, symmetric: bool = True, target: str | None = None
) -> PackedWeight:
    """Rounds an [N, K] weight to the nearest values of a scheme, and packs it.

    `group_size` and `symmetric` are for "w4a16". A group is 32, 64 or 128 columns, or a whole row for None or -1.
    """
    require_plain(weight)
    require_scheme(scheme)
    if weight.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"quantize takes a float16, bfloat16 or float32 weight, not {weight.dtype}")
    if type(symmetric) is not bool:
        raise TypeError(f"symmetric must be True or False, not {symmetric!r}")
    operand, (n, k) = operand_on(target_of(weight, target), scheme), weight.shape
    largest = 0.0 if weight.is_meta or not n * k else float(largest_of(weight.detach()))
    if not isfinite(largest):
        raise ValueError("the weight holds an infinity or a NaN, which no scale can cover")
    if scheme != "w4a16" and 0 < largest < SMALLEST_MAGNITUDE:
        raise ValueError(f"the weight underflows {scheme}: all of it is under 2^-100; rescale it")
    chunks = weight.detach().split(BLOCK * max(1, _CHUNK_ELEMENTS // BLOCK // max(1, k)))
    if scheme == "w4a16":
        size = _group_size(group_size, k)
        codes, scales, zeros = map(torch.cat, zip(*(_to_int4(rows, size, symmetric) for rows in chunks), strict=True))
        return from_int4(codes, scales, None if symmetric else zeros, torch.arange(k, device="cpu") // size, target)
    is_blocked = scheme.endswith("block")
    if not symmetric or group_size not in ((BLOCK,) if is_blocked else (128, None, -1)):
        unit = "block of 128 by 128" if is_blocked else "row"
        raise ValueError(f"{scheme} is symmetric, with a scale for each {unit}; leave out group_size and symmetric")
    block, dtype = (BLOCK, BLOCK) if is_blocked else (1, max(1, k)), getattr(torch, operand.storage)
    values, scales = map(torch.cat, zip(*(to_8bit(rows, block, dtype) for rows in chunks), strict=True))
    return from_8bit(values, scales if is_blocked else scales[:, 0] if k else scales.new_ones(n), weight.dtype, target)


def _group_size(size: object, k: int) -> int:
    if size is not None and type(size) is not int:
        raise TypeError(f"group_size must be an int or None, not {size!r}")
    if size not in (None, -1, k, *GROUPS):
        raise ValueError(f"group_size must be 32, 64 or 128, or -1 or None for a whole row, not {size}")
    return size if size is not None and size in GROUPS else max(1, k)


def _in_blocks(x: Tensor, rows: int, cols: int) -> Tensor:
    """In fp32, as [down, rows, across, cols]. Zeros fill the last ones."""
    down, across = ceil_div(x.shape[0], rows), ceil_div(x.shape[1], cols)
    padding = 0, across * cols - x.shape[1], 0, down * rows - x.shape[0]
    return functional.pad(x.float(), padding).reshape(down, rows, across, cols)


def _divided(x: Tensor, by: float) -> Tensor:
    """On a GPU, torch would multiply by a number's reciprocal."""
    return x / x.new_full((), by)


def _to_int4(weight: Tensor, size: int, symmetric: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The 15 steps span a group's values and 0. A scale is rounded up, so that they still do."""
    groups, dtype = _in_blocks(weight, 1, size)[:, 0], torch.bfloat16 if weight.itemsize == 4 else weight.dtype
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    limits = torch.finfo(dtype)
    exact = (_divided(high, 15) - _divided(low, 15)).clamp(min=limits.smallest_normal * limits.eps)
    scales = exact.to(dtype)
    scales = (scales.view(torch.int16) + (scales < exact)).view(dtype)
    zeros = torch.full_like(exact, 8) if symmetric else (-low / scales).round()
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    return codes.flatten(1)[:, : weight.shape[1]].to(torch.uint8), scales[..., 0], zeros[..., 0].to(torch.uint8)


def to_8bit(x: Tensor, block: tuple[int, int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A matrix and its blocks' scales, by the rule that the kernels apply to an activation."""
    blocks = _in_blocks(x, *block)
    largest = blocks.abs().amax((1, 3), keepdim=True).clamp(min=SMALLEST_MAGNITUDE)
    scales = _divided(largest, LARGEST[as_dtype(dtype)])
    values = (blocks / scales).flatten(2).flatten(0, 1)[: x.shape[0], : x.shape[1]]
    return (values.round() if dtype == torch.int8 else values).to(dtype).contiguous(), scales[:, 0, :, 0]


def from_8bit(values: Tensor, scales: Tensor, dtype: torch.dtype, target: str | None) -> PackedWeight:
    """The fp32 scales are [N], or one for each block. `dtype` is the weight's original one."""
    (n, k), stored = values.shape, as_dtype(values.dtype)
    if stored is INT8 and k > MOST_INT8_COLUMNS:
        raise ValueError(f"w8a8_int8 sums in int32, which takes a K of up to {MOST_INT8_COLUMNS}, not {k}")
    scheme = "w8a8_int8" if stored is INT8 else "w8a8_fp8" if scales.dim() == 1 else "w8a8_fp8_block"
    header = QuantisedHeader(n, k, str(as_dtype(dtype)), "", VERSION, scheme, "", BLOCK * (scales.dim() > 1), False, 0)
    return _packed(Parts(values, scales), header, target)


def from_int4(codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor, target: str | None) -> PackedWeight:
    """`scales` and `zeros` are [N, G], and `groups` gives each column's, in any order."""
    return _packed(*arranged_int4(codes, scales, zeros, groups), target)


def arranged_int4(codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor) -> tuple[Parts, QuantisedHeader]:
    """The columns are sorted by group, and each group is padded to a run of stored ones. It has no layout yet."""
    (n, k), groups = codes.shape, groups.cpu()
    counts = torch.bincount(groups, minlength=scales.shape[1])
    size = min(GROUPS, key=lambda size: _cost(counts, size))
    runs = ceil_div(counts, size)
    owners = torch.repeat_interleave(runs)
    order, padding = groups.argsort(stable=True), runs * size - counts
    places = torch.arange(k, device="cpu") + (padding.cumsum(0) - padding)[groups[order]]
    columns = None
    if not torch.equal(places, order):
        columns = torch.full((len(owners) * size,), -1, dtype=torch.int32, device="cpu")
        columns = columns.index_put((places,), order.int()).to(codes.device)
        codes = codes[:, columns]
    owners = owners.to(codes.device)
    has_zeros, zeros = zeros is not None, torch.full_like(scales, 8, dtype=torch.uint8) if zeros is None else zeros
    if not scales.is_meta:
        has_zeros = bool(((zeros != 8) | (scales.float().abs() >= LARGE_SCALE)).any())
    parts = Parts(codes, scales[:, owners], zeros[:, owners] if has_zeros else None, columns)
    header = QuantisedHeader(n, k, str(as_dtype(scales.dtype)), "", VERSION, "w4a16", INT4, size, has_zeros, 0)
    return parts, header if columns is None else replace(header, columns=len(columns))


def _cost(counts: Tensor, size: int) -> int:
    """The columns of padding that stored groups of this size would put before the last group."""
    return int((-counts[counts > 0][:-1] % size).sum())


def _packed(parts: Parts, header: QuantisedHeader, target: str | None) -> PackedWeight:
    header = header.on(target_of(parts.values, target))
    with torch.no_grad():
        return PackedWeight(encoded(parts, header), header.text)
