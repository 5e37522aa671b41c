"""wgmma keeps few bits of an fp8 sum. So it sums in short batches, which are added to the accumulator in fp32."""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from ..layout.partition import Partition
from ._tilelang import Buffer, Expr, fence, macro_method, named
from .emitter import Scale, clear_if
from .ping_pong import PingPong

SUM_REGISTERS = 192
"""What the accumulator and the partial sums may take together."""

Start = Callable[[int, int, Buffer], None]
"""Starts the instructions of a batch, given its part of K, its piece of the accumulator, and where to sum."""


@dataclass(frozen=True)
class Batches:
    """Those of a tile. Each multiplies one of the `parts` of K, `depth` long, for a piece of so many `registers`."""

    partition: Partition
    registers: int
    starts: tuple[int, ...]
    """Each piece's first register."""
    parts: int
    depth: int

    @property
    def count(self) -> int:
        return self.parts * len(self.starts)

    @property
    def overlap(self) -> bool:
        """Whether one runs while the last is promoted, which takes registers for both."""
        widest = self.partition.registers // len(self.starts)
        return self.count % 2 == 0 and self.partition.registers + 2 * widest <= SUM_REGISTERS

    @property
    def can_ping_pong(self) -> bool:
        return not self.overlap and self.partition.threads == 2 * self.partition.unit_threads


class Promotion:
    """The partial sums of one accumulator. Its calls may take narrower `batches` than it was made for."""

    def __init__(self, batches: Batches, acc: Buffer, warpgroup: Expr, ping_pong: bool) -> None:
        self._acc, self._turns = acc, PingPong(warpgroup, 2 if ping_pong and batches.can_ping_pong else 1)
        self._scale: Scale | None = None
        self.is_running = False
        shapes = [(batches.registers,)] * (1 + batches.overlap)
        self._shorts = [named("partial_sum", T.alloc_local(shape, acc.dtype)) for shape in shapes]
        T.evaluate(T.clear(self._short(-1)))
        self._turns.start()

    def multiply(
        self, batches: Batches, start: Start, clear: Expr, scale: Scale | None, load_scales: Callable[[], None]
    ) -> None:
        """`load_scales` is called once the last call's sums have been promoted, while the tensor cores are busy."""
        overlap, self._scale, self.is_running = batches.overlap, scale, True
        for batch in range(batches.count):  # The last is left running, to hide the caller's barriers.
            if batch == 0 or not overlap:  # If ptxas must count them across a loop, it serialises them.
                T.evaluate(T.warpgroup_wait(0))
            if overlap:
                self._start(batches, start, batch)
                if batch:
                    T.evaluate(T.warpgroup_wait(1))
            self._promote(batches, batch - 1, scale)
            if batch == 0:
                clear_if(clear, self._acc)
            if not overlap:
                self._start(batches, start, batch)
            if batch == 0:
                load_scales()

    def finish(self, batches: Batches) -> None:
        """Waits for the batch that was left running, and promotes it."""
        self.is_running = False
        T.evaluate(T.warpgroup_wait(0))
        self._promote(batches, -1, self._scale)
        T.evaluate(T.clear(self._short(-1)))

    def _short(self, batch: int) -> Buffer:
        """The registers in which the tensor cores sum for a batch."""
        return self._shorts[batch % len(self._shorts)]

    def _start(self, batches: Batches, start: Start, batch: int) -> None:
        fence(self._short(batch), batches.registers)
        self._turns.wait()
        start(*divmod(batch, len(batches.starts)), self._short(batch))
        self._turns.pass_on()

    @macro_method
    def _promote(self, batches: Batches, batch: int, scale: Scale | None) -> None:
        acc, short, (part, piece) = self._acc, self._short(batch), divmod(batch % batches.count, len(batches.starts))
        fence(short, batches.registers)
        for r in T.unroll(batches.registers):
            at = batches.partition.element(T.get_thread_binding(), batches.starts[piece] + r)
            acc[at] += short[r] if scale is None else short[r] * scale(batches.starts[piece] + r, part * batches.depth)
