"""The ways in which an operand comes to a warp's registers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import tilelang.language as T

from ..intrinsics import WarpEmitter
from ..intrinsics.emit._tilelang import Buffer, Expr, named
from ..intrinsics.emit.copies import MOST_UNROLLED, TileCopy
from ..intrinsics.emit.view import View
from .plan import Plan
from .staging import Strip, alloc_ring

_WORD = 4
"""Neither cp.async nor a register takes less."""


class Feed(ABC):
    """Of one strip."""

    def __init__(self, plan: Plan[WarpEmitter], strip: Strip) -> None:
        self.plan, self.strip, self.operand, self.name = plan, strip, strip.operand, strip.operand.name.lower()

    def begin(self, turn: Expr) -> None:  # noqa: B027
        """Before all else, in each of a block's tasks."""

    def fetch(self, k: Expr) -> None:  # noqa: B027
        """Asks for a tile, before the multiplying of an earlier one."""

    def land(self, k: Expr) -> None:  # noqa: B027
        """Finishes that, after the multiplying."""

    @abstractmethod
    def load(self, k: Expr, step: int) -> Buffer:
        """The registers of a step."""

    def refill(self, k: Expr, step: int, is_whole: bool = False) -> None:  # noqa: B027
        """Says that a step's registers are free for tile `k`, and whether all of that lies within K."""

    def fill(self, k: Expr) -> None:
        """Says so of every step."""
        for step in range(self.plan.emitter.k_steps):
            self.refill(k, step)

    def _alloc_step(self) -> Buffer:
        return named(self.name, self.plan.emitter._alloc(self.operand))


class _Shared(Feed):
    """Through a ring that all the block's threads fill: by cp.async, if the target and the rows allow."""

    def __init__(self, plan: Plan[WarpEmitter], strip: Strip, depth: Expr) -> None:
        super().__init__(plan, strip)
        self.depth, self.ring = depth, alloc_ring(plan, self.operand)
        self.registers = self._alloc_step()
        self.in_words = self._copy(0, 0).width * self.operand.dtype.itemsize >= _WORD
        self.is_asynchronous = self.in_words and "cp_async" in plan.problem.target.features

    def load(self, k: Expr, step: int) -> Buffer:
        self.plan.emitter._load(self.operand, self.registers, self._slot(k), step)
        return self.registers

    def _slot(self, k: Expr) -> View:
        return self.ring[k % self.plan.slots(self.operand)]

    def _copy(self, tile: Expr, k: Expr) -> TileCopy:
        return TileCopy(self.strip[tile], self._slot(k), self.plan.emitter.threads)

    def _send(self, k: Expr) -> None:
        copy = self._copy(k, k)
        (copy.start if self.is_asynchronous else copy.run)()


class _Resident(_Shared):
    """The ring holds all of K. The block's first task fills it, and the others have the same strip."""

    def begin(self, turn: Expr) -> None:
        _when(turn == 0, partial(_for_each, self.depth, self._send))


class _Streamed(_Shared):
    """A few tiles ahead. On AMD they wait in registers, unless their rows are very ragged."""

    def __init__(self, plan: Plan[WarpEmitter], strip: Strip, depth: Expr) -> None:
        super().__init__(plan, strip, depth)
        copy, self.relay = self._copy(0, 0), None
        if self.in_words and not self.is_asynchronous and copy.turns <= MOST_UNROLLED:
            relay = T.alloc_local((copy.turns * copy.width,), self.operand.dtype.storage)
            self.relay = named(f"next_{self.name}", relay)

    def fetch(self, k: Expr) -> None:
        if self.relay is None:
            _when(k < self.depth, partial(self._send, k))
        else:  # Past the end it loads the last tile again. Under a condition, clang would move the loads to their use.
            self._copy(T.min(k, self.depth - 1), k).load(self.relay)

    def land(self, k: Expr) -> None:
        if self.relay is not None:
            self._copy(k, k).store(self.relay)


@T.macro
def _when(condition: Expr, action: Callable[[], None]) -> None:
    if condition:
        action()


@T.macro
def _for_each(count: Expr, action: Callable[[Expr], None]) -> None:
    for k in T.serial(count):
        action(k)


class Direct(Feed):
    """Straight from global memory. Each step has its own registers, so that a whole tile can be in flight."""

    def __init__(self, plan: Plan[WarpEmitter], strip: Strip) -> None:
        super().__init__(plan, strip)
        self.registers = [self._alloc_step() for _ in range(plan.emitter.k_steps)]

    def begin(self, turn: Expr) -> None:
        self.fill(0)

    def load(self, k: Expr, step: int) -> Buffer:
        return self.registers[step]

    def refill(self, k: Expr, step: int, is_whole: bool = False) -> None:
        self.plan.emitter._load(self.operand, self.registers[step], replace(self.strip[k], is_whole=is_whole), step)


class Staged(Feed):
    """Through a shared tile of the warp's own, by cp.async. `land` waits for it."""

    def __init__(self, plan: Plan[WarpEmitter], strip: Strip) -> None:
        super().__init__(plan, strip)
        self.lanes = plan.problem.target.warp_size
        self.tile = alloc_ring(plan, self.operand)[T.get_thread_binding() // self.lanes]
        self.registers = self._alloc_step()

    def refill(self, k: Expr, step: int, is_whole: bool = False) -> None:
        """A step at a time, so that a lane keeps to a few rows, and needs few addresses."""
        if step == 0:
            T.evaluate(T.sync_warp())
        operand, depth = self.operand, self.plan.emitter._step
        at, shape = operand.index(0, step * depth), operand.index(operand.extent, depth)
        source, target = (tile.part(at, shape) for tile in (self.strip[k], self.tile))
        TileCopy(source, target, self.lanes).start()

    def land(self, k: Expr) -> None:
        T.evaluate(T.ptx_commit_group())
        T.evaluate(T.ptx_wait_group(0))
        T.evaluate(T.sync_warp())

    def load(self, k: Expr, step: int) -> Buffer:
        self.plan.emitter._load(self.operand, self.registers, self.tile, step)
        return self.registers


def feed(plan: Plan[WarpEmitter], strip: Strip, depth: Expr) -> Feed:
    """The one that the problem asks for."""
    way = plan.way(strip.operand)
    if way == "direct":
        return Direct(plan, strip)
    return (_Resident if way == "resident" else _Streamed)(plan, strip, depth)
