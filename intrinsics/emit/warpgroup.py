"""The emitter for wgmma, which four warps run together, asynchronously, on tiles in shared memory."""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd
from typing import Any

import tilelang.language as T

from ._tilelang import Buffer, Expr, fence, macro_method
from .descriptors import DescriptorEmitter, Matrix
from .emitter import PROMOTED_INSTRUCTIONS, Factor
from .promotion import SUM_REGISTERS, Promotion, Turns

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


class WarpgroupEmitter(DescriptorEmitter):
    """Multiplies whole shared tiles. `warps` counts single warps, so (8, 1) is two warpgroups along M."""

    _unit = "warpgroup"

    def __init__(self, in_dtype: object, accum_dtype: object, **options: Any) -> None:
        super().__init__(in_dtype, accum_dtype, **options)
        partition, height = self._partition, self._row.shape[0]
        spare = SUM_REGISTERS - partition.registers if self._promotes else partition.registers
        widths = self._widths(partition.unit_shape[not self._swaps])
        fitting = [width for width in widths if width * height // partition.unit_threads <= spare]
        self._require(bool(fitting), "no registers are left for the partial sums that it promotes")
        self._width = max(fitting)
        depth = gcd(self.tile[2], PROMOTED_INSTRUCTIONS * self._row.shape[2])
        self._turns = Turns(partition, self._width * height // partition.unit_threads, self.tile[2] // depth, depth)
        self._promotions: dict[Buffer, Promotion] = {}

    def alloc_acc(self) -> Buffer:
        acc = super().alloc_acc()
        if self._promotes:
            self._promotions[acc] = Promotion(self._turns, acc)
        return acc

    def mma(self, a_tile: object, b_tile: object, acc: Buffer, *, clear: Expr = False) -> None:
        self._mma(a_tile, b_tile, acc, clear)

    def wait(self, acc: Buffer, pending: int = 0) -> None:
        """Waits until at most `pending` of this warpgroup's latest `mma` calls are unfinished."""
        self._wait(acc, pending)

    def _mma(
        self,
        a_tile: object,
        b_tile: object,
        acc: Buffer,
        clear: Expr,
        factor: Factor | None = None,
        next_factors: Callable[[], None] = lambda: None,
    ) -> None:
        """`factor` and `next_factors` are for promoted sums."""
        self._check_acc(acc)
        matrices = self._matrices(a_tile, b_tile, acc)
        if self._promotes:
            promotion = self._promotion(acc)
            product = _Product(self, *matrices, promotion.warpgroup * self._partition.unit_threads)
            promotion.multiply(product.start_turn, clear, factor, next_factors)
        else:
            _Product(self, *matrices, T.get_thread_binding()).start(acc, clear)

    def _wait(self, acc: Buffer, pending: int, factor: Factor | None = None) -> None:
        self._check_acc(acc)
        if not self._promotes:
            T.evaluate(T.warpgroup_wait(pending))
            fence(acc, self._partition.registers)
        elif not pending:  # Each mma has waited for the one before it.
            self._promotion(acc).finish(factor)
        self._release_tiles(acc)

    def _promotion(self, acc: Buffer) -> Promotion:
        if acc not in self._promotions:
            raise ValueError("the accumulator must come from this emitter's alloc_acc()")
        return self._promotions[acc]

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

    @macro_method
    def start(self, acc: Buffer, clear: Expr) -> None:
        emitter, partition = self.emitter, self.emitter._partition
        repeats = emitter._width // emitter._row.shape[1]  # Of the row's map, in an instruction.
        fence(acc, partition.registers)
        T.warpgroup_arrive()
        for p in T.unroll(emitter.tile[2] // emitter._row.shape[2]):
            for i in T.unroll(partition.repeats[0]):
                for j in T.unroll(self._across):
                    self._instruction(i, j, p, acc, partition.register(i, j * repeats), T.And(clear, p == 0))
        T.warpgroup_commit_batch()

    @macro_method
    def start_turn(self, part: int, piece: int, short: Buffer) -> None:
        batch = self.emitter._turns.depth // self.emitter._row.shape[2]
        T.warpgroup_arrive()
        for p in T.unroll(batch):
            self._instruction(*divmod(piece, self._across), part * batch + p, short, 0, p == 0)
        T.warpgroup_commit_batch()

    @property
    def _across(self) -> int:
        """The instructions that lie side by side."""
        return self.emitter._partition.unit_shape[1] // self.emitter._width

    def _instruction(self, i: Expr, j: Expr, p: Expr, into: Buffer, at: Expr, clear: Expr) -> Expr:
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
