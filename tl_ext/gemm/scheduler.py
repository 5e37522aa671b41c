"""Which tile a block takes next, and where that lies in the tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import gcd, prod
from typing import TYPE_CHECKING, Any, NamedTuple

import tilelang.language as T

from ..intrinsics.emit import Buffer, Expr, Operand, View, divide, each, held, in_scalar, least, quotient, select
from ..intrinsics.layout import CORE_ROWS, VECTOR_BYTES, ceil_div
from .args import GemmArgs
from .desc import Shape
from .pipeline import WARP
from .tiles import OperandTiles, ScaleTiles

if TYPE_CHECKING:
    from .kernels.base import GemmKernel

_FEW_TOKENS = 640
"""Up to this M, all the blocks that need a tile of B ask for it at about the same time."""
Heights = tuple[int, Expr]
"""The rows that a work tile is known to have, and those that are filled for it."""


class Place(NamedTuple):
    """Of a work tile, counted in tiles."""

    part: Expr | None
    row: Expr
    col: Expr
    first_k_tile: Expr
    k_tiles: Expr
    rows: Expr | None = None
    """If it has so many of an expert's. Then `part` is the expert, and `row` counts single rows."""


@dataclass(frozen=True, eq=False)
class WorkTile:
    """`c` is the product of the first `k_tiles` of `a` and `b`."""

    a: OperandTiles
    b: OperandTiles
    c: View
    row: Expr
    """Its number along M."""
    width: Expr | None
    """Its rows of A and C, in multiples of 8, if they are not simply the tile's."""
    k_tiles: Expr
    scale_tiles: Sequence[ScaleTiles]
    wave: Expr
    expert: Expr = 0

    def of(self, operand: Operand) -> OperandTiles:
        return (self.a, self.b)[operand.axis]

    def scales(self, k: Expr, clamped: int = 0) -> list[View]:
        return [replace(tiles[k], clamped=clamped) if clamped else tiles[k] for tiles in self.scale_tiles]


@dataclass(frozen=True, eq=False)
class TileScheduler:
    """The tiles repeat for each part on C's leading axis, if any: batches, of which an operand may have just one."""

    kernel: "GemmKernel[Any]"
    shape: Shape
    a: Buffer
    b: Buffer
    c: Buffer
    scales: Mapping[str, Buffer]
    args: GemmArgs

    @property
    def count(self) -> Expr:
        """Of work tiles."""
        return prod(self.tile_counts) * (self.c.shape[0] if len(self.c.shape) > 2 else 1)

    @property
    def tile_counts(self) -> tuple[Expr, Expr]:
        """Along M and N."""
        rows, cols, _ = self.kernel.config.tile_counts(self.shape)
        return self.args.row_tiles if self.kernel.cuts_rows else rows, cols

    @property
    def grid(self) -> Expr:
        return self.kernel.grid(self.shape, self.count, self.args.blocks)

    @property
    def gather(self) -> Callable[[Expr], Expr] | None:
        """From a row of C to A's, if they differ."""
        return None

    def box_rows(self, tile: WorkTile) -> Iterator[Heights]:
        """A branch for each count of A's rows that a tile may load. Others give sums that are never stored."""
        yield 0, least(self._widest, self.shape.m) if self.kernel.avoids_edges else self._widest

    @property
    def _widest(self) -> Expr:
        return self.kernel.config.tile[0]

    @property
    def peers(self) -> Expr:
        """The blocks that load B together."""
        return 1

    def passes(self, operand: Operand) -> Expr:
        """1 if its tiles should leave L2 to the other operand's, and 2 if blocks will come back to them."""
        return 1 if operand.name == "B" and self.kernel.evicts_weight else 2

    def start(self) -> None:
        """Once in each thread of a kernel that starts early, before it asks for a tile."""

    def await_inputs(self) -> None:
        """In such a kernel, before it uses a tensor. A thread that has waited for this one's loads need not call it."""
        if "pdl" in self.kernel.target.features:
            T.evaluate(T.pdl_sync())

    def waves(self) -> Iterator[Expr]:
        """A loop, with a pass for each of the block's tiles."""
        return each(T.serial(self._waves))

    def tiles(self) -> Iterator[WorkTile]:
        return map(self.tile, self.waves())

    def warps_tiles(self) -> Iterator[WorkTile]:
        """The same for whole warps, whose lanes locate a tile each. Dividing between tiles would idle the tensor cores.

        All of a block's tiles have the first's range of K, which ptxas sees to be `uniform`, unlike a lane's own.
        """
        waves, lane = held("waves", self._waves), T.get_thread_binding() % WARP
        first = self.locate(self._number(0))
        for turn in each(T.serial(ceil_div(waves, WARP))):
            own = self.locate(self._number(T.min(turn * WARP + lane, waves - 1)))
            for i in each(T.serial(T.min(WARP, waves - turn * WARP))):
                fields = {name: x for name in ("part", "row", "col", "rows") if (x := getattr(own, name)) is not None}
                place = first._replace(**{name: held("place", T.shfl_sync(x, i)) for name, x in fields.items()})
                yield self._tile_at(place, turn * WARP + i)

    def tile(self, wave: Expr = 0) -> WorkTile:
        return self._tile_at(self.locate(self._number(wave)), wave)

    def only_tile(self) -> WorkTile:
        """Where each has a block of its own. A block that is left over ends here."""
        return self.tile()

    @property
    def _waves(self) -> Expr:
        return T.truncdiv(self.count - T.get_block_binding() + self.grid - 1, self.grid)

    def _number(self, wave: Expr) -> Expr:
        return wave * self.grid + T.get_block_binding()

    def _tile_at(self, place: Place, wave: Expr) -> WorkTile:
        kernel, (part, row, col, first, count, _) = self.kernel, self._in_scalars(place)
        (top, width), left = self.rows(row), self._start(kernel.operands[1], col)
        tiles = partial(OperandTiles, first=first, is_buffered=kernel.is_buffered)
        a = tiles(kernel.operands[0], self.a, self._batch(self.a, part), top)
        b = tiles(kernel.operands[1], self.b, self._batch(self.b, part), left, is_read_once=kernel.evicts_weight)
        return WorkTile(a, b, self._output(part, top, left), row, width, count, self._scale_tiles(a, b), wave)

    def _in_scalars(self, place: Place) -> Place:
        """AMD divides and loads in vector registers, from which clang would fill descriptors in a loop over lanes."""
        if not self.kernel.is_buffered or self.kernel.desc.shape:
            return place
        return Place(*(each if isinstance(each, int | None) else in_scalar("place", each) for each in place))

    def _output(self, part: Expr | None, top: Expr, left: Expr) -> View:
        (m, n, _), halves = self.kernel.config.tile, 2 if self.kernel.gated else 1
        return View(self.c, (part, top, left // halves)[part is None :], (m, n // halves))

    def _scale_tiles(self, a: OperandTiles, b: OperandTiles) -> list[ScaleTiles]:
        of, group = {"A": a, "B": b}, self.kernel.desc.format.group
        return [
            ScaleTiles(of[name], self.scales[name], of[name].start // rows, shape, group)
            for name, (shape, rows) in self.kernel.scale_tiles.items()
        ]

    def locate(self, number: Expr) -> Place:
        part, number = divide(number, prod(self.tile_counts)) if len(self.c.shape) > 2 else (None, number)
        return Place(part, *self._rasterize(number), 0, self.kernel.config.tile_counts(self.shape)[2])

    def rows(self, row: Expr) -> tuple[Expr, Expr | None]:
        """A tile's first row of A, and its `width`. Where the kernel has several, M is cut evenly."""
        if not self.kernel.cuts_rows:
            return self._start(self.kernel.operands[0], row), None
        # Where the GPU hands out the blocks, the narrowest should end the last wave.
        unit, row = self.kernel.row_unit, row if self.kernel.has_clusters else self.args.row_tiles - 1 - row
        top, width = (unit * each for each in share(ceil_div(self.shape.m, unit), self.args.row_tiles, row))
        return held("top", T.max(0, T.min(top, self.shape.m - width))) if self.kernel.avoids_edges else top, width

    def _batch(self, operand: Buffer, part: Expr) -> tuple[Expr, ...]:
        """A part's indices on an operand's leading axes."""
        return (T.min(part, operand.shape[0] - 1),) if self.kernel.is_batched else ()

    def _rasterize(self, number: Expr) -> tuple[Expr, Expr]:
        """A tile's row and column. Panels of rows are each walked column by column, and the last may be lower."""
        desc, (rows, cols) = self.kernel.desc, self.tile_counts
        panel, chiplets = self.kernel.config.panel, desc.target.chiplets
        if desc.resident_k:  # A block's tiles are a grid apart, so these orders keep it to one resident operand.
            panel, chiplets = rows if desc.staging[0] == "resident" else 1, 1
        if chiplets > 1:  # They take blocks in turn. Each gets one stretch, so that its L2 serves neighbours.
            (stretch, longer), (place, chiplet) = divide(rows * cols, chiplets), divide(number, chiplets)
            number = chiplet * stretch + T.min(chiplet, longer) + place
        number, within = self._in_panels(number, panel * cols)
        top, are_alike = number * panel, isinstance(rows, int) and (rows < panel or rows % panel == 0)
        col, row = divide(within, min(panel, rows) if are_alike else T.min(panel, rows - top))
        return top + row if isinstance(rows, int) else held("row", top + row), col

    def _in_panels(self, number: Expr, size: Expr) -> tuple[Expr, Expr]:
        """`divide`, which the first panel skips where no earlier kernel hides it: it delays a block's first load."""
        target = self.kernel.target
        if isinstance(size, int) or target.is_amd or (self.kernel.starts_early and "pdl" in target.features):
            return divide(number, size)
        panel = held("panel", T.if_then_else(number < size, 0, quotient(number, size)))
        return panel, held("within", number - panel * size)

    def _start(self, operand: Operand, number: Expr) -> Expr:
        """Along M or N. A last tile that overlaps its neighbour stores the same bits there."""
        if not self.kernel.avoids_edges:
            return number * operand.extent
        if not operand.k_major:
            unit = max(CORE_ROWS, VECTOR_BYTES // operand.dtype.itemsize)
        elif operand.name == "A":
            unit = 1
        else:  # B's rows are the output's columns, which go in vectors. Scales go with runs of them.
            scaled, block = self.kernel.scale_tiles.get("B", ((), 1))[1], operand.order.rows if operand.order else 1
            unit = gcd(operand.extent, max(CORE_ROWS * self.kernel.desc.format.halves, block, scaled))
        size, end = operand.extent // unit, ceil_div(self.shape[operand.axis], unit)
        return held("start", T.max(0, T.min(number * size, end - size))) * unit


class SplitKScheduler(TileScheduler):
    """Its C is the partials, with a part for each run of K."""

    def locate(self, number: Expr) -> Place:
        place = super().locate(number)
        return Place(*place[:3], *share(place.k_tiles, self.args.splits, place.part))


class ClusterScheduler(TileScheduler):
    """For Hopper, where a cluster's blocks share one work tile's K, or take neighbours along M, with one B."""

    @property
    def count(self) -> Expr:
        return super().count * self.splits

    @property
    def splits(self) -> Expr:
        return self.args.splits if self.kernel.can_split else 1

    @property
    def tile_counts(self) -> tuple[Expr, Expr]:
        return self.args.row_tiles, super().tile_counts[1]

    @property
    def grid(self) -> Expr:
        """The partials of split K take the place of the stages, so such a block has no second tile."""
        return select(self.splits > 1, self.count, super().grid)

    @property
    def _widest(self) -> Expr:
        return self.args.width

    @property
    def peers(self) -> Expr:
        return select(self.splits > 1, 1, self.args.cluster)

    def passes(self, operand: Operand) -> Expr:
        return (
            select(self.shape.m <= _FEW_TOKENS, 1, 2) if operand.name == "B" and not self.kernel.desc.resident_k else 2
        )

    def locate(self, number: Expr) -> Place:
        number, rank = divide(number, self.splits)
        place = super().locate(number)
        return Place(*place[:3], *share(place.k_tiles, self.splits, rank))


def share(total: Expr, parts: Expr, part: Expr) -> tuple[Expr, Expr]:
    """A part's first item and its count, of as equal runs as can be. The longer ones come last."""
    if isinstance(parts, int) and parts == 1:
        return 0, total
    each, rest = divide(total, parts)
    longer = part - (parts - rest)
    return held("first", part * each + T.max(0, longer)), held("count", each + T.Select(longer >= 0, 1, 0))
