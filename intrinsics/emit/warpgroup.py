"""The emitter for wgmma, which four warps run together, asynchronously, on tiles in shared memory."""

from dataclasses import dataclass
from math import gcd
from typing import Any

import tilelang.language as T

from ..layout.banks import VECTOR_BYTES, Access
from ..layout.bits import rows
from ..layout.swizzle import Swizzle, panel_width, solve
from ._tilelang import Buffer, Expr, is_multiple, mention, named
from .emitter import PROMOTED_INSTRUCTIONS, Emitter
from .operand import Operand
from .view import View

CORE_ROWS = 8
"""wgmma reads shared memory in matrices of 8 rows by 16 bytes."""

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
_SUM_REGISTERS = 192
"""What the accumulator and a partial sum may take together."""


@dataclass(frozen=True, eq=False)
class _Matrix:
    """A shared tile as a descriptor sees it: panels `span` bytes wide, with the hardware's swizzle for that width."""

    operand: Operand
    tile: View
    swizzle: Swizzle | None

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

    def describe(self, descriptor: Buffer) -> None:
        rank, span = len(self.tile.shape), self.span // VECTOR_BYTES
        stage = self.tile.buffer[(*self.tile.origin[:-rank], *[0] * rank)]
        if self.swizzle:
            leading, stride = (1 if self.operand.k_major else self.swizzle.shape[0] * span), CORE_ROWS * span
        else:
            leading, stride = 1, int(self.tile.buffer.shape[1 - rank]) * CORE_ROWS * span
        pointer = T.access_ptr(stage, "r", extent=self.operand.extent * self.operand.depth)
        # TileLang sets a descriptor field by field. Cleared first, it folds to a shift and an OR.
        T.buffer_store(descriptor, T.uint64(0), [0])
        T.initialize_wgmma_descriptor(descriptor, pointer, _SWIZZLE_MODES[self.span], leading, stride)


class WarpgroupEmitter(Emitter):
    """Multiplies whole shared tiles. `warps` counts single warps, so (8, 1) is two warpgroups along M."""

    _unit = "warpgroup"

    def __init__(self, in_dtype: object, accum_dtype: object, **options: Any) -> None:
        super().__init__(in_dtype, accum_dtype, **options)
        partition, row = self._partition, self._row
        columns = partition.unit_shape[1]
        for operand, extent in zip((self._a, self._b), partition.unit_shape, strict=True):
            if not operand.k_major:
                self._require(
                    row.transposes,
                    f"it reads {row.dtype} only with K contiguous, unlike {operand.name}; use WarpEmitter",
                )
                self._require(extent % 16 == 0, f"a warpgroup's part of {operand.name} must be a multiple of 16 wide")
        spare = _SUM_REGISTERS - partition.registers if self._promotes else partition.registers
        fitting = [w for w in row.widths if columns % w == 0 and w * row.shape[0] // partition.unit_threads <= spare]
        fitting = [width for width in fitting if self._b.k_major or width % 16 == 0]
        self._require(bool(fitting), "no registers are left for the partial sums that it promotes")
        self._width = max(fitting)
        self._short_registers = self._width * row.shape[0] // partition.unit_threads
        self._shorts: dict[Buffer, Buffer] = {}
        self._in_use: dict[Buffer, list[Buffer]] = {}

    def alloc_acc(self) -> Buffer:
        acc = super().alloc_acc()
        if self._promotes:
            self._shorts[acc] = named("partial_sum", T.alloc_local((self._short_registers,), acc.dtype))
            T.evaluate(T.clear(self._shorts[acc]))
        return acc

    def mma(self, a_tile: object, b_tile: object, acc: Buffer, *, clear: Expr = False) -> None:
        """Starts adding the tiles' product to the accumulator or, where `clear` holds, replacing it.

        Until `wait`, neither touch the accumulator nor overwrite the tiles. It gives their buffers
        the layouts of `swizzle_a` and `swizzle_b`, and refuses buffers that have others.
        """
        self._check_acc(acc)
        a, b = self._matrix(self._a, a_tile), self._matrix(self._b, b_tile)
        a_descriptor, b_descriptor = (named(f"{name}_descriptor", T.alloc_wgmma_desc()) for name in "ab")
        a.describe(a_descriptor)
        b.describe(b_descriptor)
        product = _Product(self, a, b, a_descriptor, b_descriptor)
        if self._promotes:
            _multiply_promoting(product, self._short(acc), acc, clear)
        else:
            _multiply(product, acc, clear)
        if not isinstance(a_tile, View):  # Views come from our own schedules, which hand their stages back themselves.
            self._in_use.setdefault(acc, []).extend((a.tile.buffer, b.tile.buffer))

    def wait(self, acc: Buffer, pending: int = 0) -> None:
        """Waits until at most `pending` of this warpgroup's latest `mma` calls are unfinished."""
        self._check_acc(acc)
        if not self._promotes:
            T.evaluate(T.warpgroup_wait(pending))
            _fence(acc, self._partition.registers, self._row.accum.itemsize)
        elif not pending:  # Each mma has waited for the one before it.
            _promote(self, self._short(acc), acc, self._partition.registers - self._short_registers)
            T.evaluate(T.clear(self._short(acc)))
        # T.Pipelined refills a tile right after the last statement that names it, and wgmma names only descriptors.
        for buffer in self._in_use.pop(acc, ()):
            mention(buffer)

    def _short(self, acc: Buffer) -> Buffer:
        """The registers in which the tensor cores sum for an accumulator that is promoted."""
        if acc not in self._shorts:
            raise ValueError("the accumulator must come from this emitter's alloc_acc()")
        return self._shorts[acc]

    def _swizzle(self, operand: Operand, shape: tuple[int, int]) -> Swizzle:
        itemsize, banks = operand.dtype.itemsize, self._target.banks
        # Along M or N, an instruction must start where a panel does.
        instruction = self._row.shape[0] if operand is self._a else self._width
        panel = panel_width(shape[1] if operand.k_major else gcd(shape[1], instruction), itemsize, banks)
        if panel * itemsize not in _SWIZZLE_MODES or shape[0] % CORE_ROWS:
            raise ValueError(f"wgmma needs a buffer of {operand.name} in multiples of 8 rows by 32 bytes, not {shape}")
        return solve(shape, itemsize, banks, (Access(tuple(rows(CORE_ROWS)), VECTOR_BYTES),), panel)

    def _matrix(self, operand: Operand, source: object) -> _Matrix:
        tile = operand.view(source)
        if not tile.is_shared:
            raise ValueError(
                f"wgmma reads {operand.name} from shared memory; WarpEmitter can read it from global memory"
            )
        layout = self._layout(operand, tile.buffer)
        try:
            T.annotate_layout({tile.buffer: layout})
        except ValueError:
            raise ValueError(
                f"wgmma needs the layout of swizzle_{operand.name.lower()} on {tile.buffer.name}, which has another"
            ) from None
        if operand.order:
            return _Matrix(operand, tile, None)
        swizzle = self._swizzle(operand, (int(tile.buffer.shape[-2]), int(tile.buffer.shape[-1])))
        multiples = (CORE_ROWS, self._row.shape[2]) if operand.k_major else (CORE_ROWS, swizzle.panel)
        if not all(map(is_multiple, tile.origin[-2:], multiples)):
            raise ValueError(
                f"a slice of {operand.name} must start at multiples of {multiples}, not at {tile.origin[-2:]}"
            )
        return _Matrix(operand, tile, swizzle)


@dataclass(frozen=True, eq=False)
class _Product:
    """One call's operands, as a grid of instructions."""

    emitter: WarpgroupEmitter
    a: _Matrix
    b: _Matrix
    a_descriptor: Buffer
    b_descriptor: Buffer

    @property
    def grid(self) -> tuple[int, int, int]:
        emitter, partition = self.emitter, self.emitter._partition
        return partition.repeats[0], partition.unit_shape[1] // emitter._width, emitter.tile[2] // emitter._row.shape[2]

    def register(self, i: Expr, j: Expr) -> Expr:
        return self.emitter._partition.register(i, j * (self.emitter._width // self.emitter._row.shape[1]))

    def instruction(self, i: Expr, j: Expr, p: Expr, into: Buffer, at: Expr, clear: Expr) -> Expr:
        row, width = self.emitter._row, self.emitter._width
        (m, _, k), dtype = row.shape, row.dtype.spelling
        top, left = self.emitter._partition.unit_origin(T.get_thread_binding())
        return T.ptx_wgmma_ss(
            row.accum.storage,
            f"m{m}n{width}k{k}",
            self.a.operand.k_major,
            self.b.operand.k_major,
            dtype,
            dtype,
            row.accum.spelling,
            self.a_descriptor.data,
            self.a.offset(top + i * m, p * k),
            self.b_descriptor.data,
            self.b.offset(left + j * width, p * k),
            into.data,
            at,
            T.Select(clear, 0, 1),
            1,
            1,
        )


def _fence(registers: Buffer, elements: int, itemsize: int) -> None:
    """Keeps the compiler from moving accesses to these registers across an asynchronous instruction's start or end."""
    T.warpgroup_fence_operand(registers, num_regs=elements * itemsize // 4)


@T.macro
def _multiply(product: _Product, acc: Buffer, clear: Expr) -> None:
    down, across, deep = product.grid
    _fence(acc, product.emitter._partition.registers, product.emitter._row.accum.itemsize)
    T.warpgroup_arrive()
    for p in T.unroll(deep):
        for i in T.unroll(down):
            for j in T.unroll(across):
                product.instruction(i, j, p, acc, product.register(i, j), T.And(clear, p == 0))
    T.warpgroup_commit_batch()


@T.macro
def _promote(emitter: WarpgroupEmitter, short: Buffer, acc: Buffer, first: Expr) -> None:
    """Waits for a partial sum, and adds it in fp32 to the accumulator's registers from `first` on."""
    T.warpgroup_wait(0)
    _fence(short, emitter._short_registers, 4)
    for r in T.unroll(emitter._short_registers):
        acc[emitter._partition.element(T.get_thread_binding(), first + r)] += short[r]


@T.macro
def _multiply_promoting(product: _Product, short: Buffer, acc: Buffer, clear: Expr) -> None:
    """Sums a few instructions at a time on the tensor cores, and promotes each such sum before it starts the next.

    The last is left running for the next `mma` or `wait`, which hides the caller's barriers behind it.
    """
    emitter, (down, across, deep) = product.emitter, product.grid
    batch, count = gcd(deep, PROMOTED_INSTRUCTIONS), emitter._short_registers
    _promote(emitter, short, acc, emitter._partition.registers - count)
    if clear:
        T.clear(acc)
    for turn in T.unroll(deep // batch * down * across):
        part, piece = turn // (down * across), turn % (down * across)
        if turn > 0:
            _promote(emitter, short, acc, (turn - 1) % (down * across) * count)
        _fence(short, count, 4)
        T.warpgroup_arrive()
        for p in T.unroll(batch):
            product.instruction(piece // across, piece % across, part * batch + p, short, 0, p == 0)
        T.warpgroup_commit_batch()
