"""What wgmma and tcgen05 share: both read whole tiles from shared memory, through descriptors."""

from abc import abstractmethod
from dataclasses import dataclass
from math import gcd
from typing import Any

import tilelang.language as T

from ..layout.banks import VECTOR_BYTES
from ..layout.swizzle import CORE_ROWS, HARDWARE_SPANS, Swizzle, hardware_swizzle, panel_width
from ._tilelang import Buffer, Expr, is_multiple, mention, named
from .emitter import Emitter
from .operand import Operand
from .view import View


@dataclass(frozen=True, eq=False)
class Matrix:
    """A shared tile as a descriptor sees it: panels `span` bytes wide, with the hardware's swizzle for that width."""

    operand: Operand
    tile: View
    swizzle: Swizzle | None
    descriptor: Buffer
    needs_release: bool
    """Views need none: they come from mainloops, which hand their stages back themselves."""

    @property
    def span(self) -> int:
        columns = self.swizzle.panel if self.swizzle else self.operand.order.cols  # type: ignore[union-attr]
        return columns * self.operand.dtype.itemsize

    def offset(self, mn: Expr, k: Expr) -> Expr:
        """From the start of the tile's stage to a core matrix, in units of 16 bytes."""
        vector = VECTOR_BYTES // self.operand.dtype.itemsize
        if self.swizzle:
            return self.swizzle.unswizzled_offset(*self.tile.index(self.operand.index(mn, k))[-2:]) // vector
        order, rank = self.operand.order, len(self.tile.shape)
        assert order is not None
        down, across = self.tile.index(order.index(mn, k))[-rank:][:2]
        block = down * int(self.tile.buffer.shape[1 - rank]) + across
        return block * (order.rows * order.cols // vector) + k % order.cols // vector

    @property
    def start(self) -> Expr:
        rank = len(self.tile.shape)
        stage = self.tile.buffer[(*self.tile.origin[:-rank], *[0] * rank)]
        return T.access_ptr(stage, "r", extent=self.operand.extent * self.operand.depth)

    @property
    def strides(self) -> tuple[int, int]:
        """The descriptor's leading and stride offsets, in units of 16 bytes."""
        span = self.span // VECTOR_BYTES
        if self.swizzle:
            return 1 if self.operand.k_major else self.swizzle.shape[0] * span, CORE_ROWS * span
        return 1, int(self.tile.buffer.shape[1 - len(self.tile.shape)]) * CORE_ROWS * span


class DescriptorEmitter(Emitter):
    """Its `mma` takes shared tiles and is asynchronous. `warps` counts single warps, in fours along M."""

    width: int
    """The N of an instruction."""

    def __init__(self, in_dtype: object, accum_dtype: object, **options: Any) -> None:
        super().__init__(in_dtype, accum_dtype, **options)
        self._in_use: dict[Buffer, list[Buffer]] = {}
        for operand in self.operands:
            why = f"it reads {operand.dtype} only with K contiguous, unlike {operand.name}; use WarpEmitter"
            self.require(operand.k_major or self.instruction.transposes, why)

    @abstractmethod
    def mma(self, a_tile: object, b_tile: object, acc: Buffer, *, clear: Expr = False) -> None:
        """Starts adding the tiles' product to the accumulator or, where `clear` holds, replacing it.

        Until `wait`, neither touch the accumulator nor overwrite the tiles. It gives their buffers
        the layouts of `swizzle_a` and `swizzle_b`, and refuses buffers that have others.
        """

    def _widths(self, columns: int) -> list[int]:
        """Those of the instruction that divide `columns`. Where N is contiguous, each must span whole panels."""
        second = self.operands[not self.swaps]
        multiple = 1 if second.k_major else min(HARDWARE_SPANS) // second.dtype.itemsize
        self.require(
            columns % multiple == 0, f"a warpgroup's part of {second.name} must be a multiple of {multiple} wide"
        )
        return [width for width in self.instruction.widths if columns % width == 0 and width % multiple == 0]

    @abstractmethod
    def _alloc_descriptor(self) -> Buffer: ...

    @abstractmethod
    def _describe(self, matrix: Matrix) -> None: ...

    def _matrix(self, operand: Operand, source: object, acc: Buffer) -> Matrix:
        matrix = source if isinstance(source, Matrix) else self.descriptor(operand, source)
        if matrix.operand is not operand:
            raise ValueError(
                f"the descriptor of {operand.name} must come from descriptor(emitter.{operand.name.lower()}, tile)"
            )
        if matrix.needs_release:
            self._in_use.setdefault(acc, []).append(matrix.tile.buffer)
        return matrix

    def _release_tiles(self, acc: Buffer) -> None:
        """T.Pipelined refills a tile after the last statement that names it, and the instructions name descriptors."""
        for buffer in self._in_use.pop(acc, ()):
            mention(buffer)

    @property
    def _family(self) -> str:
        return self.instruction.name.split(".")[0]

    def swizzle_pattern(self, operand: Operand, shape: tuple[int, int]) -> Swizzle:
        itemsize, banks = operand.dtype.itemsize, self.target.banks
        # Along M or N, an instruction must start where a panel does.
        instruction = self.instruction.shape[0] if operand is self.operands[self.swaps] else self.width
        panel = panel_width(shape[1] if operand.k_major else gcd(shape[1], instruction), itemsize, banks)
        if panel * itemsize not in HARDWARE_SPANS or shape[0] % CORE_ROWS:
            raise ValueError(
                f"{self._family} needs a buffer of {operand.name} in multiples of 8 rows by 32 bytes, not {shape}"
            )
        return hardware_swizzle(shape, itemsize, panel)

    def descriptor(self, operand: Operand, source: object) -> Matrix:
        """Checks a tile, and sets a descriptor to it. `mma` takes that in its place, for any number of calls."""
        tile = operand.view(source)
        if not tile.is_shared:
            raise ValueError(
                f"{self._family} reads {operand.name} from shared memory; WarpEmitter can read it from global memory"
            )
        if tile.buffer.scope() != "shared.dyn":
            raise ValueError(f"{self._family} needs {operand.name} aligned as only T.alloc_shared's default scope is")
        layout = self.swizzle(operand, tile.buffer)
        try:
            T.annotate_layout({tile.buffer: layout})
        except ValueError:
            raise ValueError(
                f"{self._family} needs the layout of swizzle_{operand.name.lower()} "
                f"on {tile.buffer.name}, which has another"
            ) from None
        descriptor = named(f"{operand.name.lower()}_descriptor", self._alloc_descriptor())
        swizzle = None if operand.order else self._swizzle_of(operand, tile)
        matrix = Matrix(operand, tile, swizzle, descriptor, needs_release=not isinstance(source, View))
        # TileLang sets it field by field. Cleared first, it folds to a shift and an OR.
        T.buffer_store(descriptor, T.uint64(0), [0])
        self._describe(matrix)
        return matrix

    def _swizzle_of(self, operand: Operand, tile: View) -> Swizzle:
        swizzle = self.swizzle_pattern(operand, (int(tile.buffer.shape[-2]), int(tile.buffer.shape[-1])))
        multiples = (CORE_ROWS, self.instruction.shape[2]) if operand.k_major else (CORE_ROWS, swizzle.panel)
        if not all(map(is_multiple, tile.origin[-2:], multiples)):
            raise ValueError(
                f"a slice of {operand.name} must start at multiples of {multiples}, not at {tile.origin[-2:]}"
            )
        return swizzle
