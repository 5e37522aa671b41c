"""Which tile a block takes next, and where that lies in the tensors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import TYPE_CHECKING, Any

import tilelang.language as T

from ..intrinsics.emit import Buffer, Expr, Operand, View, divide, each, held
from ..intrinsics.layout import CORE_ROWS, VECTOR_BYTES, ceil_div
from .desc import Shape
from .tiles import OperandTiles, ScaleTiles

if TYPE_CHECKING:
    from .kernels.base import GemmKernel


@dataclass(frozen=True, eq=False)
class WorkTile:
    """`c` is the product of the first `k_tiles` of `a` and `b`."""

    a: OperandTiles
    b: OperandTiles
    c: View
    tokens: Expr
    """The rows of A that need loading. Others give sums that are never stored."""
    k_tiles: Expr
    scale_tiles: Sequence[ScaleTiles]
    wave: Expr

    def scales(self, k: Expr, is_whole: bool = False) -> list[View]:
        return [replace(tiles[k], is_whole=is_whole) for tiles in self.scale_tiles]


@dataclass(frozen=True, eq=False)
class TileScheduler:
    """For one matrix product. A subclass repeats its tiles for several `parts`, which C's leading axis counts."""

    kernel: "GemmKernel[Any]"
    shape: Shape
    a: Buffer
    b: Buffer
    c: Buffer
    scales: Mapping[str, Buffer]
    """Of "A" and "B"."""
    parts: Expr = 1

    @property
    def count(self) -> Expr:
        """Of work tiles."""
        return self._tiles * self.parts

    @property
    def grid(self) -> Expr:
        return self.kernel.grid(self.shape, self.count)

    def waves(self) -> Iterator[Expr]:
        """A loop, with a pass for each of the block's tiles."""
        return each(T.serial(T.truncdiv(self.count - T.get_block_binding() + self.grid - 1, self.grid)))

    def tiles(self) -> Iterator[WorkTile]:
        return map(self.tile, self.waves())

    def tile(self, wave: Expr = 0) -> WorkTile:
        kernel, format, number = self.kernel, self.kernel.desc.format, wave * self.grid + T.get_block_binding()
        part, number = divide(number, self._tiles) if len(self.c.shape) > 2 else (None, number)
        (row, col), (first, count), (a, b) = self._rasterize(number), self.k_range(part), kernel.operands
        of = {
            "A": OperandTiles(a, self.a, self.batch(self.a, part), self._start(a, row), first),
            "B": OperandTiles(b, self.b, self.batch(self.b, part), self._start(b, col), first, kernel.evicts_weight),
        }
        scales = [
            ScaleTiles(of[name], self.scales[name], of[name].start // rows, shape, format.group)
            for name, (shape, rows) in kernel.scale_tiles.items()
        ]
        c = View(self.c, (part, of["A"].start, of["B"].start)[part is None :], kernel.config.tile[:2])
        return WorkTile(of["A"], of["B"], c, T.min(a.extent, self.shape.m), count, scales, wave)

    def k_range(self, part: Expr) -> tuple[Expr, Expr]:
        """A part's first tile of K, and their count."""
        return 0, self.kernel.config.tile_counts(self.shape)[2]

    def batch(self, operand: Buffer, part: Expr) -> tuple[Expr, ...]:
        """A part's indices on an operand's leading axes."""
        return ()

    @property
    def _tiles(self) -> Expr:
        rows, cols, _ = self.kernel.config.tile_counts(self.shape)
        return rows * cols

    def _rasterize(self, number: Expr) -> tuple[Expr, Expr]:
        """A tile's row and column. Panels of rows are each walked column by column, and the last may be lower."""
        desc, (rows, cols, _) = self.kernel.desc, self.kernel.config.tile_counts(self.shape)
        panel, chiplets = self.kernel.config.panel, desc.target.chiplets
        if desc.resident_k:  # A block's tiles are a grid apart, so these orders keep it to one resident operand.
            panel, chiplets = rows if desc.staging[0] == "resident" else 1, 1
        if chiplets > 1:  # They take blocks in turn. Each gets one stretch, so that its L2 serves neighbours.
            (stretch, longer), (place, chiplet) = divide(rows * cols, chiplets), divide(number, chiplets)
            number = chiplet * stretch + T.min(chiplet, longer) + place
        number, within = divide(number, panel * cols)
        top, are_alike = number * panel, isinstance(rows, int) and (rows < panel or rows % panel == 0)
        col, row = divide(within, min(panel, rows) if are_alike else T.min(panel, rows - top))
        return top + row if isinstance(rows, int) else held("row", top + row), col

    def _start(self, operand: Operand, number: Expr) -> Expr:
        """Along M or N. A last tile that overlaps its neighbour stores the same bits there."""
        if not self.kernel.avoids_edges:
            return number * operand.extent
        if not operand.k_major:
            unit = max(CORE_ROWS, VECTOR_BYTES // operand.dtype.itemsize)
        elif operand.name == "A":
            unit = 1
        else:  # B's rows are the output's columns, which go in vectors. Scales go with runs of them.
            unit = gcd(operand.extent, max(CORE_ROWS, self.kernel.scale_tiles.get("B", ((), 1))[1]))
        size, end = operand.extent // unit, ceil_div(self.shape[operand.axis], unit)
        return held("start", T.max(0, T.min(number * size, end - size))) * unit


class BatchedScheduler(TileScheduler):
    """An operand with one batch serves them all."""

    def batch(self, operand: Buffer, part: Expr) -> tuple[Expr, ...]:
        return (T.min(part, operand.shape[0] - 1),)


class SplitKScheduler(TileScheduler):
    """Its C is the partials."""

    def k_range(self, part: Expr) -> tuple[Expr, Expr]:
        _, count = super().k_range(part)
        each = held("split", T.truncdiv(count + self.parts - 1, self.parts))
        return held("first", part * each), held("k_tiles", T.min(each, count - part * each))
