"""Codes with a 16-bit scale for each group of columns. The tensor cores get each weight as `unpack` gives it."""

from collections.abc import Sequence
from itertools import product
from typing import Any, ClassVar, Self

import tilelang.language as T
import torch
from torch import Tensor
from torch.nn import functional

from ..intrinsics.emit import Buffer, Expr, View, held, load_vector, macro_method, named, set_pair
from ..intrinsics.isa import DType, Target, as_dtype
from .base import MainloopStep, Parts, ScaleTile, Tile
from .codes import BOTH_HALVES, ROWS, CodeFormat, DecodingStep
from .header import Header


class GroupFormat(CodeFormat):
    """A subclass gives `quantize`, `dequantize` and `decode_pair`."""

    bits, code = 4, "int4"
    groups: ClassVar[tuple[int, ...]] = 128, 64, 32

    @classmethod
    def of(cls, dtype: str, group: int = 0, zeros: bool = False) -> Self:
        return cls(group, zeros, as_dtype(dtype))

    def __str__(self) -> str:
        return f"{self.scheme} {self.scale} groups of {self.group}" + " with zeros" * self.zeros

    def decode_pair(self, codes: Expr, scale: Expr, zero: Expr | None) -> Expr:
        """In a kernel: a vector of two weights, from an int32 with their codes at bits 0 and 16, among `high_bits`."""
        raise NotImplementedError

    @property
    def high_bits(self) -> int:
        """What each code comes with, at no cost."""
        return 0

    def scales_shape(self, n: Expr, k: Expr) -> tuple[Expr, ...]:
        return (n + ROWS - 1) // ROWS, (k + self.group - 1) // self.group, ROWS * (1 + self.zeros)

    def allows(self, header: Header) -> bool:
        are_known = header.stored == self.code and self.group in self.groups and header.dtype in map(str, self.dtypes)
        return are_known and header.depth >= header.k and header.columns % self.group == 0 and not header.static

    def encode(self, parts: Parts, header: Header) -> Tensor:
        """Scales lie in blocks of 16 rows, in which rows 8 apart are together, since one lane holds both."""
        fields = [x.to(getattr(torch, self.scale.storage)) for x in (parts.scales, parts.zeros) if x is not None]
        rows = functional.pad(torch.stack(fields, -1), (0, 0, 0, 0, 0, -header.n % ROWS))
        scales = rows.view(len(rows) // ROWS, 2, 8, *rows.shape[1:]).permute(0, 3, 2, 1, 4)
        return super().encode(parts._replace(scales=scales), header)

    def decode(self, data: Tensor, header: Header) -> Parts:
        parts = super().decode(data, header)
        blocks = parts.scales.view(*parts.scales.shape[:2], 8, 2, 1 + self.zeros)
        rows = blocks.permute(0, 3, 2, 1, 4).flatten(0, 2)[: header.n]
        return parts._replace(scales=rows[..., 0], zeros=rows[..., 1] if self.zeros else None)

    def scale_tiles(self, tile: Tile) -> dict[str, ScaleTile]:
        return {"B": (self.scales_shape(*tile[1:]), ROWS)}

    def step(self, target: Target, dtype: DType) -> type[MainloopStep]:
        return GroupStep


class GroupStep(DecodingStep):
    def __init__(self, emitter: Any, format: GroupFormat, start: Expr, n: Expr) -> None:
        super().__init__(emitter, format, start, n)
        self.groups, self.fields = max(1, emitter.tile[2] // format.group), 1 + format.zeros
        count = self.groups * self.repeats * self.rows * self.fields
        self.scales = named("scales", T.alloc_local((count,), format.scale.storage))
        # An instruction holds one constant. With this one hidden in a register, the mask and the OR are one.
        self.high_bits = held("high_bits", T.min(n, 1) * (format.high_bits * BOTH_HALVES))

    def load_scales(self, tiles: Sequence[View]) -> None:
        width = self.rows * self.fields
        for group, repeat in product(range(self.groups), range(self.repeats)):
            at = self.block_row(repeat) // ROWS, group, (self.row % 8 * 2 + self.row // 8) * self.fields
            load_vector(self.scales, (group * self.repeats + repeat) * width, tiles[0], at, width)

    @macro_method
    def decode_word(self, word: Expr, repeat: Expr, k: Expr, weights: Buffer, first: Expr) -> None:
        for pair in T.unroll(self.pairs):
            at = ((k // self.format.group * self.repeats + repeat) * self.rows + pair % self.rows) * self.fields
            set_pair(weights, first + 2 * pair, self.pair(word, pair, at))

    def pair(self, word: Expr, pair: Expr, at: Expr) -> Expr:
        """Two of a word's weights, whose scale is the thread's number `at`."""
        bits = self.format.bits
        codes = (word >> bits * pair) & (2**bits - 1) * BOTH_HALVES | self.high_bits
        return self.format.decode_pair(codes, self.scales[at], self.scales[at + 1] if self.format.zeros else None)
