"""fp8 in blocks: each partial sum is scaled as it is promoted to fp32."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import gcd
from typing import Any, NamedTuple

import tilelang.language as T

from ...intrinsics.emit._tilelang import Buffer, Expr, named
from ...intrinsics.emit.copies import load_vector
from ...intrinsics.emit.view import View
from ...schemes import BLOCK, Format
from .product import Product


def run_of(width: int) -> int:
    """A tile this wide is made of runs of so many rows of the weight. None may cross into another block."""
    return gcd(width, BLOCK)


class _Scale(NamedTuple):
    """One that a thread keeps at `place` in `registers`. It is element `at` of A's (0) or B's (1) `tile`."""

    registers: Buffer
    place: int
    tile: int
    at: tuple[Expr, Expr]


class BlockProduct(Product):
    """A thread keeps a scale for each of its rows of A and each of its runs of B. Unused places cost nothing."""

    def __init__(self, emitter: Any, format: Format, start: Expr, n: Expr) -> None:
        super().__init__(emitter, format, start, n)
        self.partition, self.groups = emitter._partition, max(1, emitter.tile[2] // BLOCK)
        (self.height, width), self.run = self.partition.unit_shape, run_of(self.partition.unit_shape[1])
        self.runs = width // self.run
        self.a = named("a_scales", T.alloc_local((self.groups * self.height,), "float32"))
        self.b = named("b_scales", T.alloc_local((self.groups * self.runs,), "float32"))
        self.rows = sorted({self.partition.element(0, r)[0] for r in range(self.partition.registers)})
        if emitter._unit != "warp":  # Its first promotion is of zeros.
            for scale in self._scales():
                T.buffer_store(scale.registers, T.float32(0), [scale.place])

    @staticmethod
    def scale_tiles(format: Format, tile: tuple[int, int, int]) -> dict[str, tuple[int, ...]]:
        (m, n, k), run = tile, run_of(tile[1])
        return {"A": (m, max(1, k // BLOCK)), "B": ((n - 1 + BLOCK - run) // BLOCK + 1, max(1, k // BLOCK))}

    @staticmethod
    def rows_per_scale(operand: str) -> int:
        return 1 if operand == "A" else BLOCK

    def load_scales(self, tiles: Sequence[View]) -> None:
        for scale in self._scales():
            load_vector(scale.registers, scale.place, tiles[scale.tile], scale.at, 1)

    def step(self, a: Buffer, b: Buffer, acc: Buffer, step: int) -> None:
        self.emitter._multiply(a, b, acc, partial(self._factor, k=step * self.emitter._step))

    def mma(self, a: View, b: View, scales: Sequence[View], acc: Buffer, clear: Expr) -> None:
        self.emitter._mma(a, b, acc, clear, self._factor, partial(self.load_scales, scales))

    def wait(self, acc: Buffer, pending: int = 0) -> None:
        self.emitter._wait(acc, pending, self._factor)

    def _scales(self) -> Iterator[_Scale]:
        thread = T.get_thread_binding()
        top, left = self.partition.element(thread, 0)[0], self.partition.unit_origin(thread)[1]
        for group in range(self.groups):
            for row in self.rows:
                yield _Scale(self.a, group * self.height + row, 0, (top + row, group))
            for run in range(self.runs):
                block = (self.start % BLOCK + left + run * self.run) // BLOCK
                yield _Scale(self.b, group * self.runs + run, 1, (block, group))

    def _factor(self, register: Expr, k: Expr) -> Expr:
        (row, col), group = self.partition.element(0, register), k // BLOCK
        return self.a[group * self.height + row] * self.b[group * self.runs + col // self.run]
