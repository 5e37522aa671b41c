"""The copy paths from an operand's global tiles to a warp's registers."""

from abc import ABC, abstractmethod
from dataclasses import replace

import tilelang.language as T

from ..intrinsics.emit import MOST_UNROLLED, Buffer, Expr, Ring, TileCopy, View, WarpEmitter, macro_method, named
from .tiles import OperandTiles


class Loader(ABC):
    """Of `count` tiles, with room for `stages` of them in shared memory, if it passes through there."""

    def __init__(self, emitter: WarpEmitter, tiles: OperandTiles, count: Expr, stages: int) -> None:
        self.emitter, self.tiles, self.count, self.stages = emitter, tiles, count, stages
        self.operand, self.name = tiles.operand, tiles.operand.name.lower()
        self._allocate()

    def begin(self, wave: Expr) -> None:  # noqa: B027
        """Before all else, in each work tile."""

    def issue(self, k: Expr) -> None:  # noqa: B027
        """Asks for a tile, before the multiplying of an earlier one."""

    def complete(self, k: Expr) -> None:  # noqa: B027
        """Finishes that, after the multiplying."""

    @abstractmethod
    def load(self, k: Expr, step: int) -> Buffer:
        """The registers of a step."""

    def refill(self, k: Expr, step: int, clamped: int = 0) -> None:  # noqa: B027
        """Says that a step's registers are free for tile `k`, of which so many axes may be `clamped`."""

    def fill(self, k: Expr, clamped: int = 0) -> None:
        """Says so of every step."""
        for step in range(self.emitter.k_steps):
            self.refill(k, step, clamped)

    @abstractmethod
    def _allocate(self) -> None: ...

    def _alloc_step(self) -> Buffer:
        return named(self.name, T.alloc_local((self.emitter.elements(self.operand),), self.operand.dtype.storage))

    def _load_step(self, registers: Buffer, tile: View, step: int) -> Buffer:
        self.emitter.load(self.operand, registers, tile, step)
        return registers


class _SharedLoader(Loader):
    """Through a ring that all the block's threads fill: by cp.async, if the target and the rows allow."""

    def _allocate(self) -> None:
        self.ring, self.registers = Ring.of(self.emitter, self.operand, self.stages), self._alloc_step()
        self.offsets = TileCopy(self.tiles[0], self.ring[0], self.emitter.threads).gathered_offsets()
        self.in_words = self._copy(0, 0).in_words
        self.is_asynchronous = self.in_words and "cp_async" in self.emitter.target.features

    def load(self, k: Expr, step: int) -> Buffer:
        return self._load_step(self.registers, self.ring[k % self.stages], step)

    def _copy(self, tile: Expr, k: Expr) -> TileCopy:
        return TileCopy(self.tiles[tile], self.ring[k % self.stages], self.emitter.threads, self.offsets)

    def _send(self, k: Expr) -> None:
        copy = self._copy(k, k)
        (copy.start if self.is_asynchronous else copy.run)()


class ResidentLoader(_SharedLoader):
    """The ring holds all of K. The block's first work tile fills it, and the others have the same operand."""

    @macro_method
    def begin(self, wave: Expr) -> None:
        if wave == 0:
            for k in T.serial(self.count):
                self._send(k)


class StreamedLoader(_SharedLoader):
    """A few tiles ahead. On AMD they wait in registers, unless their rows are very ragged."""

    def _allocate(self) -> None:
        super()._allocate()
        copy, self.next = self._copy(0, 0), None
        if self.in_words and not self.is_asynchronous and copy.turns <= MOST_UNROLLED:
            registers = T.alloc_local((copy.turns * copy.width,), self.operand.dtype.storage)
            self.next = named(f"next_{self.name}", registers)

    @macro_method
    def issue(self, k: Expr) -> None:
        is_inside = k < self.count
        if self.next is not None:  # Past the end it takes the last again. Under an `if`, clang would delay the loads.
            self._copy(T.min(k, self.count - 1), k).load(self.next)
        elif is_inside:
            self._send(k)

    def complete(self, k: Expr) -> None:
        if self.next is not None:
            self._copy(k, k).store(self.next)


class DirectLoader(Loader):
    """Straight from global memory. Each step has its own registers, so that a whole tile can be in flight."""

    def _allocate(self) -> None:
        self.registers = [self._alloc_step() for _ in range(self.emitter.k_steps)]

    def begin(self, wave: Expr) -> None:
        self.fill(0)

    def load(self, k: Expr, step: int) -> Buffer:
        return self.registers[step]

    def refill(self, k: Expr, step: int, clamped: int = 0) -> None:
        self._load_step(self.registers[step], replace(self.tiles[k], clamped=clamped), step)


class PerWarpLoader(Loader):
    """Through a stage of the warp's own, by cp.async. `complete` waits for it."""

    def _allocate(self) -> None:
        self.lanes = self.emitter.target.warp_size
        self.stage = Ring.of(self.emitter, self.operand, self.stages)[T.get_thread_binding() // self.lanes]
        self.registers, self.offsets = self._alloc_step(), self._copy(0, 0, None).gathered_offsets()

    def refill(self, k: Expr, step: int, clamped: int = 0) -> None:
        """The lanes have met since they read the stage, at the instructions that took it."""
        self._copy(k, step, self.offsets).start()

    def _copy(self, k: Expr, step: int, offsets: Buffer | None) -> TileCopy:
        """A step at a time, so that a lane keeps to a few rows, and needs few addresses."""
        operand, depth = self.operand, self.emitter.step_depth
        at, shape = operand.index(0, step * depth), operand.index(operand.extent, depth)
        return TileCopy(self.tiles[k].part(at, shape), self.stage.part(at, shape), self.lanes, offsets)

    def complete(self, k: Expr) -> None:
        T.evaluate(T.sync_warp())  # Or ptxas may put the other operand's loads after the wait.
        T.evaluate(T.ptx_commit_group())
        T.evaluate(T.ptx_wait_group(0))
        T.evaluate(T.sync_warp())

    def load(self, k: Expr, step: int) -> Buffer:
        return self._load_step(self.registers, self.stage, step)


LOADERS: dict[str, type[Loader]] = {"streamed": StreamedLoader, "resident": ResidentLoader, "direct": DirectLoader}
