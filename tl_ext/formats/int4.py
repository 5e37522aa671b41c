"""int4 in groups: a weight is (code - zero point) * scale, rounded once."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import tilelang.language as T
import torch
from torch import Tensor

from ..intrinsics.emit import Expr, View, named, set_pair, word
from ..intrinsics.isa import BF16, FP16, DType, Target, as_dtype
from ..intrinsics.layout import ceil_div
from . import int4_range
from .base import MainloopStep, Parts
from .header import Header
from .nibbles import BOTH_HALVES, NibbleFormat, NibbleStep
from .ranges import require_finite
from .rounding import by_chunks, divided, in_blocks

_MAGIC = {FP16: (0x6400, 1024), BF16: (0x4300, 128)}
"""The bits and the value of the number whose last place is 1. With a code in its low bits, it is their sum."""
_LINE = {"slopes": (127 + 106) << 23 | (127 + 110) << 7, "offsets": (0x8000 | (127 - 20) << 7) * BOTH_HALVES}
"""In bf16, for two rows: 2^110 and 2^106, and twice -2^-20."""


class Int4(NibbleFormat):
    """Its parts' zero points are uint8, or None if all are 8. A group of any other size is a run of its `groups`."""

    scheme = "w4a16"

    @classmethod
    def from_tensors(cls, codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor) -> tuple[Parts, Header]:
        """`scales` and `zeros` are [N, G], and `groups` gives each column's. They are sorted by it, and padded."""
        (n, k), groups, dtype = codes.shape, groups.cpu(), str(as_dtype(scales.dtype))
        counts = torch.bincount(groups, minlength=scales.shape[1])
        size = min(cls.groups, key=lambda size: int((-counts[counts > 0][:-1] % size).sum()))  # The least padding.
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
            has_zeros = bool(((zeros != 8) | (scales.float().abs() >= int4_range.LARGE_SCALE)).any())
        header = Header(cls.of(dtype, size, has_zeros), n, k, dtype, columns=0 if columns is None else len(columns))
        return Parts(codes, scales[:, owners], zeros[:, owners] if has_zeros else None, columns), header

    @classmethod
    def quantize(cls, weight: Tensor, target: Target, group_size: int | None, symmetric: bool) -> tuple[Parts, Header]:
        k = weight.shape[1]
        if group_size is not None and type(group_size) is not int:
            raise TypeError(f"group_size must be an int or None, not {group_size!r}")
        if group_size not in (None, -1, k, *cls.groups):
            raise ValueError(f"group_size must be 32, 64 or 128, or -1 or None for a whole row, not {group_size}")
        size = group_size if group_size is not None and group_size in cls.groups else max(1, k)
        codes, scales, zeros = by_chunks(partial(_rounded, size=size, symmetric=symmetric), weight)
        return cls.from_tensors(codes, scales, None if symmetric else zeros, torch.arange(k, device="cpu") // size)

    def dequantize(self, parts: Parts, header: Header, rows: slice) -> Tensor:
        places = _places(parts, header)
        codes, groups = parts.values[rows, slice(None) if parts.columns is None else places], places // self.group
        return (codes.float() - (8 if parts.zeros is None else parts.zeros[rows, groups])) * parts.scales[rows, groups]

    def slice_unit(self, parts: Parts, header: Header, axis: int) -> int:
        """Act-order's groups are scattered over K, and a whole row's has no edge in it."""
        return self.group if axis and not header.columns and not _is_one_group(parts) else 1

    def sliced(self, parts: Parts, header: Header, axis: int, run: slice) -> tuple[Parts, Header]:
        if not axis:
            return super().sliced(parts, header, axis, run)
        places = _places(parts, header, "cpu")[run]
        groups = places * 0 if _is_one_group(parts) else places // self.group
        parts, new = self.from_tensors(parts.values[:, places], parts.scales, parts.zeros, groups)
        return parts, replace(new, stored=header.stored, layout=header.layout)

    def encode(self, parts: Parts, header: Header) -> Tensor:
        """A zero point is stored as the number that a kernel subtracts."""
        scales, zeros = int4_range.cast_scales(parts, header), parts.zeros
        # Any code may be decoded, as padding is. An infinity there would turn the zero beside it into a NaN.
        reach = 8 if zeros is None else torch.maximum(zeros, 15 - zeros)
        require_finite(scales * reach, "a group's farthest code, once scaled,", header.dtype)
        if self.zeros:
            zeros = (torch.full_like(scales, 8) if zeros is None else zeros.to(scales.dtype)) + _MAGIC[self.scale][1]
        return super().encode(parts._replace(scales=scales, zeros=zeros), header)

    def decode(self, data: Tensor, header: Header) -> Parts:
        parts = super().decode(data, header)
        return parts._replace(zeros=None if parts.zeros is None else (parts.zeros - _MAGIC[self.scale][1]).byte())

    def examined(self, data: Tensor, header: Header) -> tuple[Tensor, Header]:
        return int4_range.examined(data, header)

    @property
    def high_bits(self) -> int:
        return _MAGIC[self.scale][0]

    def decode_pair(self, codes: Expr, scale: Expr, zero: Expr | None) -> Expr:
        zero = T.cast(_MAGIC[self.scale][1] + 8, scale.dtype) if zero is None else zero
        return (T.reinterpret(codes, f"{scale.dtype}x2") - T.Broadcast(zero, 2)) * T.Broadcast(scale, 2)

    def step(self, target: Target, dtype: DType) -> type[MainloopStep]:
        return _FusedStep if self.scale is dtype is BF16 and not (self.zeros or target.is_amd) else NibbleStep


class _FusedStep(NibbleStep):
    """For symmetric bf16 on NVIDIA, where 16-bit arithmetic and the tensor cores take turns: one multiply-add a pair.

    As a bf16, the byte b is b * 2^-133. So with a scale under 2^18, code * (scale * 2^110) - 8 * scale * 2^-23 is
    exact until its one rounding. A word's odd pairs stay in their bytes' high nibbles, and are of the second row.
    """

    gain = 2**23

    def __init__(self, emitter: Any, format: Int4, start: Expr, n: Expr) -> None:
        super().__init__(emitter, format, start, n)
        self.slopes, self.offsets = (named(name, T.alloc_local(self.scales.shape, "bfloat16")) for name in _LINE)

    def load_scales(self, tiles: Sequence[View]) -> None:
        super().load_scales(tiles)
        for at, (registers, factors) in product(
            range(0, 2 * self.groups * self.repeats, 2), zip((self.slopes, self.offsets), _LINE.values(), strict=True)
        ):
            both, constants = (T.reinterpret(bits, "bfloat16x2") for bits in (word(self.scales, at), T.uint32(factors)))
            set_pair(registers, at, both * constants)

    def pair(self, word: Expr, pair: Expr, at: Expr) -> Expr:
        codes = T.reinterpret((word >> pair // 2 * 8) & (0xF * BOTH_HALVES << pair % 2 * 4), "bfloat16x2")
        return T.fma2(codes, T.Broadcast(self.slopes[at], 2), T.Broadcast(self.offsets[at], 2))


def _rounded(weight: Tensor, size: int, symmetric: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The 15 steps span a group's values and 0. A scale is rounded up, so that they still do."""
    groups, dtype = in_blocks(weight, 1, size)[:, 0], torch.bfloat16 if weight.itemsize == 4 else weight.dtype
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    limits = torch.finfo(dtype)
    exact = (divided(high, 15) - divided(low, 15)).clamp(min=limits.smallest_normal * limits.eps)
    scales = exact.to(dtype)
    scales = (scales.view(torch.int16) + (scales < exact)).view(dtype)
    zeros = torch.full_like(exact, 8) if symmetric else (-low / scales).round()
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    return codes.flatten(1)[:, : weight.shape[1]].to(torch.uint8), scales[..., 0], zeros[..., 0].to(torch.uint8)


def _places(parts: Parts, header: Header, device: str | None = None) -> Tensor:
    """Where each column of K is stored."""
    if parts.columns is None:
        return torch.arange(header.k, device=device or parts.values.device)
    return parts.columns.argsort()[header.depth - header.k :].to(device)  # The padding sorts first.


def _is_one_group(parts: Parts) -> bool:
    fields = (field for field in (parts.scales, parts.zeros) if field is not None)
    return not parts.scales.is_meta and all((field == field[:, :1]).all() for field in fields)
