"""The order of a preshuffled weight, derived from the instruction that multiplies it."""

from dataclasses import dataclass

from .banks import VECTOR_BYTES, Access, Banks
from .bits import BitLayout, Index, cols, lane_map, rows
from .swizzle import solve


@dataclass(frozen=True)
class Preshuffle:
    """An [N, K] weight as a grid of blocks, each contiguous. `block` maps (row, col) to an offset in the block.

    The blocks run along K whichever way the weight came, so that every dtype reaches the fastest
    instruction. A weight that came as [K, N] gets two more axes of extent 1: a square one shuffled
    with the wrong `is_transpose` then has the wrong shape, not just the wrong bytes.
    """

    block: BitLayout
    is_transpose: bool

    @property
    def rows(self) -> int:
        return self.block.size("row")

    @property
    def cols(self) -> int:
        return self.block.size("col")

    def shape(self, n: int, k: int) -> tuple[int, ...]:
        return -(-n // self.rows), -(-k // self.cols), *self._marker(1), self.rows * self.cols

    def index(self, n: Index, k: Index) -> tuple[Index, ...]:
        return n // self.rows, k // self.cols, *self._marker(0), *self.block(row=n, col=k)

    def _marker(self, value: int) -> tuple[int, ...]:
        return () if self.is_transpose else (value, value)


def preshuffle(operand: BitLayout, itemsize: int, banks: Banks, is_transpose: bool) -> Preshuffle:
    """One block holds 16 bytes for each lane of an instruction's B `operand`, so a warp takes it in one load.

    Its swizzle makes a plain copy of it in shared memory free of conflicts for readers that take
    16 bytes from each of its rows: ldmatrix and wgmma.
    """
    height = operand.shape[0]
    width = operand.size("lane") // height * VECTOR_BYTES // itemsize
    swizzle = solve((height, width), itemsize, banks, (Access(tuple(rows(height)), VECTOR_BYTES),))
    block = BitLayout.of(
        ("offset",),
        row=[(swizzle.offset(*point),) for point in rows(height)],
        col=[(swizzle.offset(*point),) for point in cols(width)],
    )
    return Preshuffle(block, is_transpose)


def contiguous_k(operand: BitLayout, itemsize: int) -> BitLayout:
    """A renumbering of K that gives each lane of `operand` runs of up to 16 bytes.

    A product does not depend on the order of K, as long as both operands use the same.
    """
    in_registers, in_lanes = ([point for point in operand.bases[name] if point[1]] for name in ("reg", "lane"))
    run = (VECTOR_BYTES // itemsize).bit_length() - 1
    old_of_new = lane_map(col=[*in_registers[:run], *in_lanes, *in_registers[run:]])
    return lane_map(col=[(0, new) for (new,) in old_of_new.invert().bases["col"]])
