"""e4m3 with 16-bit activations, for any target, with a scale for each row or for each block."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import tilelang.language as T
import torch
from torch import Tensor

from ..intrinsics.emit import Expr, View, load_vector, named
from ..intrinsics.isa import BF16, FP16, DType, Target, as_dtype
from .base import MainloopStep, Parts
from .blocks import BLOCK, BlockScales
from .e4m3 import converted
from .floats import FloatFormat, FloatStep, both
from .header import Header
from .ranges import has_values
from .rounding import in_blocks, require_options, weight_to_8bit

_E4M3 = torch.float8_e4m3fn
_UNITS = {BF16: 127 + 120 << 7, FP16: 15 + 8 << 10}
"""The bits of what turns a code in that dtype's places into its value."""
_LEAST, _MOST = 2.0**-25, 146
"""With a scale between them, float16 holds a block's range."""


class WeightOnlyFp8(FloatFormat):
    """Its parts' values are e4m3fn. The tensor cores multiply them as they are, and a row's scale follows in fp32."""

    scheme, bits, code, mantissa, groups = "w8a16_fp8", 8, "e4m3", 3, (0, BLOCK)
    pieces = {0: 0x87F0}, {4: 0x8080, 8: 0x0770}

    @classmethod
    def of(cls, dtype: str, group: int = 0, zeros: bool = False) -> Any:
        return (_InBlocks if group else WeightOnlyFp8)(group, zeros)

    @classmethod
    def from_tensors(cls, values: Tensor, scales: Tensor, dtype: torch.dtype) -> tuple[Parts, Header]:
        """Of either e4m3. The fp32 scales are [N], or one for each block."""
        (n, k), name, block = values.shape, str(as_dtype(dtype)), BLOCK * (scales.dim() - 1)
        return Parts(*converted(values, scales, _E4M3, block)), Header(cls.of(name, block), n, k, name)

    @classmethod
    def quantize(cls, weight: Tensor, target: Target, group_size: int | None, symmetric: bool) -> tuple[Parts, Header]:
        require_options(cls.scheme, group_size, symmetric, f"row or, with group_size={BLOCK}, each block", None, -1)
        block = BLOCK * (group_size == BLOCK)
        least = _LEAST if block and weight.dtype == torch.float16 else 0
        return cls.from_tensors(*weight_to_8bit(weight, block, _E4M3, cls.scheme, least), weight.dtype)

    def packed(self, values: Tensor, header: Header) -> Tensor:
        return super().packed(values.view(torch.uint8), header)

    def unpacked(self, data: Tensor, header: Header) -> Tensor:
        return super().unpacked(data, header).view(_E4M3)

    def step(self, target: Target, dtype: DType) -> type[MainloopStep]:
        return _RoundingStep if self.group else _RowStep


class _InBlocks(BlockScales, WeightOnlyFp8):
    """The tensor cores multiply value times scale, rounded to x's dtype."""

    decoding_cost = 2

    def __str__(self) -> str:
        return f"{self.scheme} blocks"

    def examined(self, data: Tensor, header: Header) -> tuple[Tensor, Header]:
        """It reads the values only if a scale is doubtful."""
        sizes, excess = data[header.sections.scales].view(torch.float32).abs(), set()
        if has_values(data) and ((sizes < _LEAST) | (sizes > _MOST)).any():
            parts = self.decode(data, header)
            for half in [self.half(parts, header.n // 2, which) for which in (0, 1)] if self.gated else [parts]:
                largest = in_blocks(half.values, BLOCK, BLOCK).abs_().amax((1, 3)) * (sizes := half.scales.abs())
                found = {"overflows": largest.half().isinf(), "underflows": (sizes < _LEAST) & (largest > 0)}
                excess |= {name for name, blocks in found.items() if blocks.any()}
        return data, replace(header, excess=min(excess, default=""))


class _RowStep(FloatStep):
    def scaled(self, pair: Expr, repeat: Expr, k: Expr, row: int) -> Expr:
        return pair * T.reinterpret(both(_UNITS[self.emitter.a.dtype]), pair.dtype)


class _RoundingStep(_RowStep):
    def __init__(self, emitter: Any, format: _InBlocks, start: Expr, n: Expr) -> None:
        super().__init__(emitter, format, start, n)
        self.places = list(product(*map(range, (max(1, emitter.tile[2] // BLOCK), self.repeats, self.rows))))
        self.scales = named("scales", T.alloc_local((len(self.places),), "float32"))

    def load_scales(self, tiles: Sequence[View]) -> None:
        for place, (group, repeat, row) in enumerate(self.places):
            at = self.format.scale_index(self.start, self.block_row(repeat) + self.row + 8 * row, group)
            load_vector(self.scales, place, tiles[0], at, 1)

    def scaled(self, pair: Expr, repeat: Expr, k: Expr, row: int) -> Expr:
        scale = self.scales[(k // BLOCK * self.repeats + repeat) * self.rows + row]
        return T.cast(super().scaled(pair, repeat, k, row), "float32x2") * T.Broadcast(scale, 2)
