"""The orders of preshuffled weights, derived from the instruction that multiplies them."""

from dataclasses import dataclass
from functools import cache

from .banks import VECTOR_BYTES
from .bits import BitLayout, Index, ceil_div, cols, lane_map, powers, rows
from .swizzle import hardware_swizzle


@dataclass(frozen=True)
class Preshuffle:
    """A weight as a grid of contiguous blocks, each `rows` of N by `cols` of K.

    Without a `swizzle`, the grid and each block lie as the weight came: [N, K] if `is_transpose`,
    else [K, N]. That is TileLang's convention for MFMA.

    A `swizzle` maps (row, col) to an offset in the block. Such blocks run along K whichever way the
    weight came, so that every dtype reaches the fastest instruction. A weight that came as [K, N]
    then gets two more axes of extent 1: a square one shuffled with the wrong `is_transpose` has the
    wrong shape, not just the wrong bytes.
    """

    rows: int
    cols: int
    is_transpose: bool
    swizzle: BitLayout | None = None

    @property
    def elements(self) -> "Preshuffle":
        """With shapes and indices that count single elements."""
        return Preshuffle(self.rows, self.cols, self.is_transpose, self.swizzle)

    @property
    def k_major(self) -> bool:
        return self.is_transpose or self.swizzle is not None

    def shape(self, n: Index, k: Index) -> tuple[Index, ...]:
        block = (*self._marker(1), self.rows * self.cols) if self.swizzle else self._ordered(self.rows, self.cols)
        return *self._ordered(ceil_div(n, self.rows), ceil_div(k, self.cols)), *block

    def index(self, n: Index, k: Index) -> tuple[Index, ...]:
        grid = self._ordered(n // self.rows, k // self.cols)
        if self.swizzle:
            return *grid, *self._marker(0), *self.swizzle(row=n, col=k)
        return *grid, *self._ordered(n % self.rows, k % self.cols)

    def _ordered(self, n: Index, k: Index) -> tuple[Index, Index]:
        return (n, k) if self.k_major else (k, n)

    def _marker(self, value: int) -> tuple[int, ...]:
        return () if self.is_transpose else (value, value)


@cache
def swizzled_blocks(operand: BitLayout, itemsize: int, is_transpose: bool) -> Preshuffle:
    """One block holds 16 bytes for each lane of an instruction's B `operand`, so a warp takes it in one load.

    Its swizzle makes a plain copy of it in shared memory free of conflicts for readers that take
    16 bytes from each of its rows: ldmatrix and wgmma.
    """
    height = operand.shape[0]
    width = operand.size("lane") // height * VECTOR_BYTES // itemsize
    swizzle = hardware_swizzle((height, width), itemsize)
    block = BitLayout.of(
        ("offset",),
        row=[(swizzle.offset(*point),) for point in rows(height)],
        col=[(swizzle.offset(*point),) for point in cols(width)],
    )
    return Preshuffle(height, width, is_transpose, block)


def contiguous_k(operand: BitLayout, itemsize: int) -> BitLayout:
    """A renumbering of K that gives each lane of `operand` runs of up to 16 bytes.

    A product does not depend on the order of K, as long as both operands use the same.
    """
    in_registers, in_lanes = ([point for point in operand.bases[name] if point[1]] for name in ("reg", "lane"))
    run = (VECTOR_BYTES // itemsize).bit_length() - 1
    old_of_new = lane_map(col=[*in_registers[:run], *in_lanes, *in_registers[run:]])
    return lane_map(col=[(0, new) for (new,) in old_of_new.invert().bases["col"]])


@dataclass(frozen=True)
class Codes(Preshuffle):
    """Of elements that are loaded in 32-bit words. The swizzle counts elements, and shapes and indices count words."""

    per_word: int = 8

    def shape(self, n: Index, k: Index) -> tuple[Index, ...]:
        *grid, elements = super().shape(n, k)
        return *grid, elements // self.per_word

    def index(self, n: Index, k: Index) -> tuple[Index, ...]:
        *grid, element = super().index(n, k)
        return *grid, element // self.per_word


def code_blocks(fragment: BitLayout, bits: int) -> Codes:
    """One block holds 16 bytes for each lane of a `fragment`, and each word a run of its registers.

    The two halves of a register lie 16 bits apart, so one shift and one mask bring them out together.
    """
    (half, *registers), lanes = fragment.bases["reg"], filter(any, fragment.bases["lane"])
    within = len(powers(16 // bits))
    places = lane_map(offset=[*registers[:within], half, *registers[within:], *lanes])
    return Codes(places.shape[0], places.shape[1], True, places.invert(), 32 // bits)


def renumbered(fragment: BitLayout, order: BitLayout) -> BitLayout:
    """The fragment with K in an order from `contiguous_k`."""
    return lane_map(**order.bases).tile(fragment.shape[0], along="row", by="row").compose(fragment)
