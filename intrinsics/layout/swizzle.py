"""Layouts of shared tiles, solved so that neither the writer nor the reader has bank conflicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from .banks import VECTOR_BYTES, Access, Banks
from .bits import BitLayout, Index, cols, power_of_two_in, powers, rows

CORE_ROWS = 8
"""ldmatrix, wgmma and tcgen05 read shared memory in matrices of 8 rows by 16 bytes."""
HARDWARE_SPANS = 128, 64, 32
"""The bytes in a panel's row, for each of the swizzles that TMA and descriptors know."""


@dataclass(frozen=True)
class Swizzle:
    """A tile cut into panels of `panel` columns, each row-major but for an XOR that depends on the row.

    `pattern` maps (row, col) to an offset within the panel's first rows, and repeats below them.
    """

    shape: tuple[int, int]
    itemsize: int
    pattern: BitLayout

    @property
    def panel(self) -> int:
        return self.pattern.size("col")

    @property
    def period(self) -> int:
        return self.pattern.size("row")

    def split(self, row: Index, col: Index) -> tuple[Index, Index, Index]:
        """An element's panel, its repeat of the pattern, and its offset in that repeat."""
        return col // self.panel, row // self.period, *self.pattern(row=row, col=col)

    def offset(self, row: Index, col: Index) -> Index:
        panel, repeat, within = self.split(row, col)
        return (panel * self.shape[0] + repeat * self.period) * self.panel + within

    def unswizzled_offset(self, row: Index, col: Index) -> Index:
        """The offset before the XOR. This is what descriptors hold, since the hardware applies the XOR."""
        return (col // self.panel * self.shape[0] + row) * self.panel + col % self.panel

    def passes(self, access: Access, banks: Banks, rows: int | None = None) -> int:
        """How many times slower than its best an access is, counting only its lanes in the first `rows`."""
        points = [point for point in banks.served_together(access) if rows is None or point[0] < rows]
        return banks.passes([self.offset(*point) * self.itemsize for point in points], access)


def panel_width(columns: int, itemsize: int, banks: Banks) -> int:
    """The widest panel that divides the columns and is no longer than a line of the banks."""
    return min(power_of_two_in(columns), banks.line // itemsize)


def row_major_copy(columns: int, itemsize: int, lanes: int, *, writes: bool) -> Access:
    """A warp that moves a tile in 16-byte vectors, with consecutive lanes along the rows."""
    along = cols(power_of_two_in(columns), VECTOR_BYTES // itemsize)
    return Access(tuple([*along, *rows(lanes)][: lanes.bit_length() - 1]), VECTOR_BYTES, writes)


@cache
def solve(
    shape: tuple[int, int], itemsize: int, banks: Banks, accesses: Sequence[Access], panel: int | None = None
) -> Swizzle:
    """The swizzle with the fewest conflicts over the accesses.

    Each row bit that the banks cannot see gets, in turn, the smallest XOR that keeps it apart from the
    bits before it. One access rules out a proper subspace of the choices, and two such spaces never
    cover them all, so a writer and a reader are always both served.
    """
    panel = panel or panel_width(shape[1], itemsize, banks)
    line, vector = banks.line // itemsize, VECTOR_BYTES // itemsize
    height = power_of_two_in(shape[0])

    def swizzle(masks: dict[int, int]) -> Swizzle:
        period = 2 * max((row for row, mask in masks.items() if mask), default=0)
        row_bases = [(row * panel ^ masks.get(row, 0),) for row in powers(max(period, 1))]
        pattern = BitLayout.of(("offset",), col=[(col,) for col in powers(panel)], row=row_bases)
        return Swizzle(shape, itemsize, pattern)

    def cost(masks: dict[int, int]) -> int:
        candidate = swizzle(masks)
        return sum(candidate.passes(access, banks, rows=2 * max(masks)) for access in accesses)

    masks: dict[int, int] = {}
    if panel >= vector:
        for row in powers(height, line // panel):
            masks = min(({**masks, row: mask} for mask in range(0, line, vector)), key=cost)
    return swizzle(masks)


def hardware_swizzle(shape: tuple[int, int], itemsize: int, panel: int | None = None) -> Swizzle:
    """Solving for a reader of core matrices gives exactly the modes that TMA, wgmma and tcgen05 have."""
    return solve(shape, itemsize, Banks(count=32), (Access(tuple(rows(CORE_ROWS)), VECTOR_BYTES),), panel)
