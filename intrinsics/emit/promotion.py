"""wgmma keeps few bits of an fp8 sum, so it sums in short turns, and each is then added to the accumulator in fp32."""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from ..layout.partition import Partition
from ._tilelang import Buffer, Expr, fence, held, macro_method, meet, named
from .emitter import Factor

SUM_REGISTERS = 192
"""What the accumulator and the partial sums may take together."""
_BATONS = 10
"""The first of two barriers, above the epilogue's."""

Start = Callable[[int, int, Buffer], None]
"""Starts the instructions of a turn, given its part of K, its piece of the accumulator, and where to sum."""


@dataclass(frozen=True)
class Turns:
    """Those of a tile. Each multiplies one of the `parts` of K, `depth` long, for a piece of so many `registers`."""

    partition: Partition
    registers: int
    parts: int
    depth: int

    @property
    def pieces(self) -> int:
        return self.partition.registers // self.registers

    @property
    def count(self) -> int:
        return self.parts * self.pieces

    @property
    def overlap(self) -> bool:
        """Whether one runs while the last is promoted, which takes registers for both."""
        return self.count % 2 == 0 and self.partition.registers + 2 * self.registers <= SUM_REGISTERS

    @property
    def can_alternate(self) -> bool:
        return self.count == 1 and self.partition.threads == 2 * self.partition.unit_threads


class Promotion:
    """The partial sums of one accumulator."""

    def __init__(self, turns: Turns, acc: Buffer) -> None:
        self._turns, self._acc, self._alternates = turns, acc, False
        # After a shuffle ptxas knows that a warp's lanes agree, and computes descriptors in uniform registers.
        self.warpgroup = held("warpgroup", T.shfl_sync(T.get_thread_binding() // turns.partition.unit_threads, 0))
        shapes = [(turns.registers,)] * (1 + turns.overlap)
        self._shorts = [named("partial_sum", T.alloc_local(shape, acc.dtype)) for shape in shapes]
        T.evaluate(T.clear(self._short(-1)))

    def alternate(self) -> None:
        """Left alone, two warpgroups promote at the same time. From here on they pass a baton, where that pays."""
        if self._turns.can_alternate:
            self._alternates = True
            self._start_relay()

    def multiply(self, start: Start, clear: Expr, factor: Factor | None, next_factors: Callable[[], None]) -> None:
        """`next_factors` is called once the last call's sums have been promoted, while the tensor cores are busy."""
        overlap = self._turns.overlap
        for turn in range(self._turns.count):  # The last is left running, which hides the caller's barriers behind it.
            if turn == 0 or not overlap:  # If ptxas must count batches across a loop, it serialises them.
                T.evaluate(T.warpgroup_wait(0))
            if overlap:
                self._start(start, turn)
                if turn:
                    T.evaluate(T.warpgroup_wait(1))
            self._promote(turn - 1, factor)
            if turn == 0:
                self._clear_if(clear)
            if not overlap:
                self._start(start, turn)
            if turn == 0:
                next_factors()

    def finish(self, factor: Factor | None) -> None:
        """Waits for the turn that was left running, and promotes it."""
        T.evaluate(T.warpgroup_wait(0))
        self._promote(-1, factor)
        T.evaluate(T.clear(self._short(-1)))

    def _short(self, turn: int) -> Buffer:
        """The registers in which the tensor cores sum for a turn."""
        return self._shorts[turn % len(self._shorts)]

    def _start(self, start: Start, turn: int) -> None:
        threads = self._turns.partition.threads
        fence(self._short(turn), self._turns.registers)
        if self._alternates:
            T.evaluate(meet(_BATONS + self.warpgroup, threads))
        start(*divmod(turn, self._turns.pieces), self._short(turn))
        if self._alternates:
            T.evaluate(T.named_barrier_arrive(_BATONS + 1 - self.warpgroup, threads))

    @macro_method
    def _promote(self, turn: int, factor: Factor | None) -> None:
        turns, acc, short, count = self._turns, self._acc, self._short(turn), self._turns.registers
        part, piece = divmod(turn % turns.count, turns.pieces)
        fence(short, count)
        for r in T.unroll(count):
            at = turns.partition.element(T.get_thread_binding(), piece * count + r)
            acc[at] += short[r] if factor is None else short[r] * factor(piece * count + r, part * turns.depth)

    @macro_method
    def _start_relay(self) -> None:
        unit = self.warpgroup
        if unit == 1:
            T.named_barrier_arrive(_BATONS, self._turns.partition.threads)

    @macro_method
    def _clear_if(self, clear: Expr) -> None:
        if clear:
            T.clear(self._acc)
