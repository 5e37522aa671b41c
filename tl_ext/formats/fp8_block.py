"""fp8 with a scale for each block of 128 by 128. Each partial sum is scaled as it is promoted to fp32."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from math import gcd
from typing import Any

import tilelang.language as T

from ..intrinsics.emit import Buffer, Expr, PingPong, View, load_vector, named
from ..intrinsics.isa import DType, Target
from .base import MainloopStep, ScaleTile, Tile
from .blocks import BLOCK, BlockScales
from .interleave import half_of
from .w8a8 import Fp8


class Fp8Block(BlockScales, Fp8):
    scheme, groups = "w8a8_fp8_block", (BLOCK,)

    def scale_tiles(self, tile: Tile) -> dict[str, ScaleTile]:
        return {"A": ((tile[0], max(1, tile[2] // BLOCK)), 1)} | super().scale_tiles(tile)

    def step(self, target: Target, dtype: DType) -> type[MainloopStep]:
        return _BlockStep


class _BlockStep(MainloopStep):
    """A thread keeps a scale for each of its rows of A, and for each run of B's rows that stays within a block."""

    def __init__(self, emitter: Any, format: Fp8Block, start: Expr, n: Expr) -> None:
        super().__init__(emitter, format, start, n)
        self.partition, self.groups = emitter.partition, max(1, emitter.tile[2] // BLOCK)
        (self.height, width), self.run = self.partition.unit_shape, gcd(self.partition.unit_shape[1], format.height)
        self.runs = width // self.run
        self.a = named("a_scales", T.alloc_local((self.groups * self.height,), "float32"))  # nvcc drops the unused.
        self.b = named("b_scales", T.alloc_local((self.groups * self.runs * format.halves,), "float32"))
        self.rows = sorted({self.partition.element(0, r)[0] for r in range(self.partition.registers)})
        if emitter.unit != "warp":
            self.rows = [row for row in self.rows if row < emitter.rows]
        if emitter.unit != "warp":  # Its first promotion is of zeros.
            for registers, place, _, _ in self._scales():
                T.buffer_store(registers, T.float32(0), [place])

    def load_scales(self, tiles: Sequence[View]) -> None:
        for registers, place, operand, at in self._scales():
            load_vector(registers, place, tiles[operand], at, 1)

    def mma(self, a: Buffer, b: Buffer, acc: Buffer, step: int) -> None:
        self.emitter.mma(a, b, acc, scale=partial(self._scale, k=step * self.emitter.step_depth))

    def wgmma(
        self, a: View, b: View, scales: Sequence[View], acc: Buffer, turns: PingPong, release: Callable[[], None]
    ) -> None:
        def turn_over() -> None:  # The last tile is done with as soon as this one's first batch has started.
            self.load_scales(scales)
            release()

        self.emitter.mma(a, b, acc, scale=self._scale, load_scales=turn_over)
        self.emitter.wait(acc, pending=self.pending)

    def _scales(self) -> Iterator[tuple[Buffer, int, int, tuple[Expr, ...]]]:
        """For each that a thread keeps: its registers and its place there, its operand, and its place in the tile."""
        thread = T.get_thread_binding()
        top, left = self.partition.element(thread, 0)[0], self.partition.unit_origin(thread)[1]
        for group in range(self.groups):
            for row in self.rows:
                yield self.a, group * self.height + row, 0, (top + row, group)
            for run, half in product(range(self.runs), range(self.format.halves)):
                col = run * self.run + half * self.format.gated
                yield self.b, self._place(group, col), 1, self.format.scale_index(self.start, left + col, group)

    def _place(self, group: Expr, col: Expr) -> Expr:
        """Of the scale for one of the unit's columns."""
        place, gated = group * self.runs + col // self.run, self.format.gated
        return place * 2 + half_of(col, gated) if gated else place

    def _scale(self, register: Expr, k: Expr) -> Expr:
        (row, col), group = self.partition.element(0, register), k // BLOCK
        return self.a[group * self.height + row] * self.b[self._place(group, col)]
