"""The emitter for wgmma, which four warps run together, asynchronously, on tiles in shared memory."""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd
from typing import Any

import tilelang.language as T

from ._tilelang import Buffer, Expr, held, meet, named
from .descriptors import DescriptorEmitter, Matrix
from .emitter import PROMOTED_INSTRUCTIONS, Factor

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
_SUM_REGISTERS = 192
"""What the accumulator and a partial sum may take together."""
_BATONS = 10
"""The first of two barriers, above the epilogue's."""


class WarpgroupEmitter(DescriptorEmitter):
    """Multiplies whole shared tiles. `warps` counts single warps, so (8, 1) is two warpgroups along M."""

    _unit = "warpgroup"

    def __init__(self, in_dtype: object, accum_dtype: object, **options: Any) -> None:
        super().__init__(in_dtype, accum_dtype, **options)
        partition, height = self._partition, self._row.shape[0]
        spare = _SUM_REGISTERS - partition.registers if self._promotes else partition.registers
        widths = self._widths(partition.unit_shape[not self._swaps])
        fitting = [width for width in widths if width * height // partition.unit_threads <= spare]
        self._require(bool(fitting), "no registers are left for the partial sums that it promotes")
        self._width = max(fitting)
        self._short_registers = self._width * height // partition.unit_threads
        # Sums that are promoted go in turns: a part of K for a piece of the accumulator. Two can overlap if both fit.
        self._part_depth = gcd(self.tile[2], PROMOTED_INSTRUCTIONS * self._row.shape[2])
        self._pieces = partition.registers // self._short_registers
        self._turns = self.tile[2] // self._part_depth * self._pieces
        self._overlaps = self._turns % 2 == 0 and 2 * self._short_registers <= spare
        self._shorts: dict[Buffer, list[Buffer]] = {}
        self._units: dict[Buffer, Expr] = {}
        self._alternating: set[Buffer] = set()
        self._can_alternate = self._promotes and self._turns == 1 and self.threads == 2 * partition.unit_threads

    def alloc_acc(self) -> Buffer:
        acc = super().alloc_acc()
        if self._promotes:
            # After a shuffle ptxas knows that a warp's lanes agree, and computes descriptors in uniform registers.
            unit = T.get_thread_binding() // self._partition.unit_threads
            self._units[acc] = held("warpgroup", T.shfl_sync(unit, 0))
            shapes = [(self._short_registers,)] * (1 + self._overlaps)
            self._shorts[acc] = [named("partial_sum", T.alloc_local(shape, acc.dtype)) for shape in shapes]
            T.evaluate(T.clear(self._short(acc, -1)))
        return acc

    def mma(self, a_tile: object, b_tile: object, acc: Buffer, *, clear: Expr = False) -> None:
        """Starts adding the tiles' product to the accumulator or, where `clear` holds, replacing it.

        Until `wait`, neither touch the accumulator nor overwrite the tiles. It gives their buffers
        the layouts of `swizzle_a` and `swizzle_b`, and refuses buffers that have others.
        """
        self._mma(a_tile, b_tile, acc, clear)

    def wait(self, acc: Buffer, pending: int = 0) -> None:
        """Waits until at most `pending` of this warpgroup's latest `mma` calls are unfinished."""
        self._wait(acc, pending)

    def _alternate(self, acc: Buffer) -> None:
        """Left alone, two warpgroups promote at the same time. From here on they pass a baton, where that pays."""
        if self._can_alternate:
            self._alternating.add(acc)
            _start_relay(self, self._units[acc])

    def _mma(
        self,
        a_tile: object,
        b_tile: object,
        acc: Buffer,
        clear: Expr,
        factor: Factor | None = None,
        next_factors: Callable[[], None] = lambda: None,
    ) -> None:
        """`next_factors` is called once the last call's sums have been promoted, while the tensor cores are busy."""
        self._check_acc(acc)
        thread = self._units[acc] * self._partition.unit_threads if acc in self._units else T.get_thread_binding()
        product = _Product(self, *self._matrices(a_tile, b_tile, acc), thread)
        if not self._promotes:
            _multiply(product, acc, clear)
            return
        for turn in range(self._turns):  # The last is left running, which hides the caller's barriers behind it.
            if turn == 0 or not self._overlaps:  # If ptxas must count batches across a loop, it serialises them.
                T.evaluate(T.warpgroup_wait(0))
            if self._overlaps:
                _start_turn(product, acc, turn)
                if turn:
                    T.evaluate(T.warpgroup_wait(1))
            _promote(self, acc, turn - 1, factor)
            if turn == 0:
                _clear_if(clear, acc)
            if not self._overlaps:
                _start_turn(product, acc, turn)
            if turn == 0:
                next_factors()

    def _wait(self, acc: Buffer, pending: int, factor: Factor | None = None) -> None:
        self._check_acc(acc)
        if not self._promotes:
            T.evaluate(T.warpgroup_wait(pending))
            _fence(acc, self._partition.registers, self._row.accum.itemsize)
        elif not pending:  # Each mma has waited for the one before it.
            T.evaluate(T.warpgroup_wait(0))
            _promote(self, acc, -1, factor)
            T.evaluate(T.clear(self._short(acc, -1)))
        self._release_tiles(acc)

    def _short(self, acc: Buffer, turn: int) -> Buffer:
        """The registers in which the tensor cores sum for a turn."""
        if acc not in self._shorts:
            raise ValueError("the accumulator must come from this emitter's alloc_acc()")
        return self._shorts[acc][turn % len(self._shorts[acc])]

    def _alloc_descriptor(self) -> Buffer:
        return T.alloc_wgmma_desc()

    def _describe(self, matrix: Matrix) -> None:
        T.initialize_wgmma_descriptor(matrix.descriptor, matrix.start, _SWIZZLE_MODES[matrix.span], *matrix.strides)


@dataclass(frozen=True, eq=False)
class _Product:
    """One call's operands, as a grid of instructions."""

    emitter: WarpgroupEmitter
    a: Matrix
    b: Matrix
    thread: Expr
    """Any of the warpgroup's."""

    @property
    def grid(self) -> tuple[int, int, int]:
        emitter, partition = self.emitter, self.emitter._partition
        return partition.repeats[0], partition.unit_shape[1] // emitter._width, emitter.tile[2] // emitter._row.shape[2]

    def register(self, i: Expr, j: Expr) -> Expr:
        return self.emitter._partition.register(i, j * (self.emitter._width // self.emitter._row.shape[1]))

    def instruction(self, i: Expr, j: Expr, p: Expr, into: Buffer, at: Expr, clear: Expr) -> Expr:
        row, width = self.emitter._row, self.emitter._width
        (m, _, k), dtype = row.shape, row.dtype.spelling
        top, left = self.emitter._partition.unit_origin(self.thread)
        return T.ptx_wgmma_ss(
            row.accum.storage,
            f"m{m}n{width}k{k}",
            self.a.operand.k_major,
            self.b.operand.k_major,
            dtype,
            dtype,
            row.accum.spelling,
            self.a.descriptor.data,
            self.a.offset(top + i * m, p * k),
            self.b.descriptor.data,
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
def multiply_registers(
    emitter: WarpgroupEmitter, a: Matrix, b: Buffer, first: int, count: int, acc: Buffer, clear: Expr
) -> None:
    """If the emitter swaps: starts `count` instructions along K from `first` on. `b` holds each repeat's in turn."""
    row, partition, width = emitter._row, emitter._partition, emitter._width
    (m, _, k), dtype = row.shape, row.dtype.spelling
    _fence(b, int(b.shape[0]), row.dtype.itemsize)
    _fence(acc, partition.registers, row.accum.itemsize)
    T.warpgroup_arrive()
    for p in T.unroll(count):
        for j in T.unroll(partition.repeats[1]):
            T.ptx_wgmma_rs(
                *(row.accum.storage, f"m{m}n{width}k{k}", True, dtype, dtype, row.accum.spelling),
                *(b.data, (j * count + p) * (m * k // partition.unit_threads)),
                *(a.descriptor.data, a.offset(partition.unit_origin(T.get_thread_binding())[0], (first + p) * k)),
                *(acc.data, partition.register(0, j), T.Select(T.And(clear, p == 0), 0, 1), 1, 1),
            )
    T.warpgroup_commit_batch()


@T.macro
def _promote(emitter: WarpgroupEmitter, acc: Buffer, turn: int, factor: Factor | None) -> None:
    """Adds a finished turn's partial sum to the accumulator in fp32."""
    short, count = emitter._short(acc, turn), emitter._short_registers
    part, piece = divmod(turn % emitter._turns, emitter._pieces)
    _fence(short, count, 4)
    for r in T.unroll(count):
        at = emitter._partition.element(T.get_thread_binding(), piece * count + r)
        acc[at] += short[r] if factor is None else short[r] * factor(piece * count + r, part * emitter._part_depth)


@T.macro
def _start_turn(product: _Product, acc: Buffer, turn: int) -> None:
    emitter, across = product.emitter, product.grid[1]
    short, batch = emitter._short(acc, turn), emitter._part_depth // emitter._row.shape[2]
    part, piece = divmod(turn, emitter._pieces)
    _fence(short, emitter._short_registers, 4)
    if acc in emitter._alternating:
        meet(_BATONS + emitter._units[acc], emitter.threads)
    T.warpgroup_arrive()
    for p in T.unroll(batch):
        product.instruction(piece // across, piece % across, part * batch + p, short, 0, p == 0)
    T.warpgroup_commit_batch()
    if acc in emitter._alternating:
        T.named_barrier_arrive(_BATONS + 1 - emitter._units[acc], emitter.threads)


@T.macro
def _start_relay(emitter: WarpgroupEmitter, unit: Expr) -> None:
    if unit == 1:
        T.named_barrier_arrive(_BATONS, emitter.threads)


@T.macro
def _clear_if(clear: Expr, acc: Buffer) -> None:
    if clear:
        T.clear(acc)
