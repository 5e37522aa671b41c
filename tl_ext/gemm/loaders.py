"""The copy paths from an operand's global tiles to a warp's registers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import tilelang.language as T

from ..intrinsics.emit import Access, Buffer, Expr, Ring, TileCopy, View, WarpEmitter, named
from ..intrinsics.isa import INT32
from ..intrinsics.layout import VECTOR_BYTES, ceil_div
from .tiles import OperandTiles


@dataclass(eq=False)
class Loader(ABC):
    """It has registers for each of a tile's steps or, with codes, for each of its blocks. Compilers reuse them."""

    emitter: WarpEmitter
    tiles: OperandTiles

    def __post_init__(self) -> None:
        self.operand = operand = self.tiles.operand
        count = operand.shape[1] if operand.dtype is INT32 else self.emitter.k_steps
        self.steps_for_each, size = self.emitter.k_steps // count, self.emitter.elements(operand)
        self.registers = [
            named(operand.name.lower(), T.alloc_local((size,), operand.dtype.storage)) for _ in range(count)
        ]
        self._vectors: int = ceil_div(size * operand.dtype.itemsize, VECTOR_BYTES)
        self.prefetches: list[Access] = []
        self.refills: list[Access] = []
        """The most instructions that those two methods issue."""

    def begin(self) -> None:  # noqa: B027
        """Before the first step of a work tile."""

    def prefetch(self, k: Expr, step: int) -> None:  # noqa: B027
        """Before a step of tile `k` is multiplied."""

    def load(self, step: int) -> Buffer:
        """The registers of a step."""
        return self.registers[step // self.steps_for_each]

    @abstractmethod
    def refill(self, k: Expr, step: int, clamped: int = 0) -> None:
        """Says that a step's registers are free for tile `k`, of which so many axes may be `clamped`."""

    def fill(self, k: Expr, clamped: int = 0) -> None:
        """Says so of every step."""
        for step in range(self.emitter.k_steps):
            self.refill(k, step, clamped)

    def complete(self) -> None:  # noqa: B027
        """Between that and the tile's first step."""

    def _load(self, tile: View, number: int) -> None:
        self.emitter.load(self.operand, self.registers[number], tile, number)


class RingPosition:
    """The stage of the tile that a loop over K is at.

    If it `is_counted`, a variable wraps around. From a loop's own count, nvcc makes an address that starts at shared
    memory's and grows in each pass, and ptxas 13.0 may then take that for shared memory's own.
    """

    def __init__(self, stages: int, is_counted: bool) -> None:
        self.stages, self._stage = stages, None
        if is_counted and stages > 1:
            self._stage = named("stage", T.alloc_var("int32"))
            T.buffer_store(self._stage, T.int32(0), [0])  # Anew for each work tile.

    def stage(self, k: Expr, ahead: int = 0) -> Expr:
        """Of a tile so far `ahead` of that one, `k`."""
        if self._stage is None:
            return (k + ahead) % self.stages
        stage, ahead = self._stage[0], ahead % self.stages
        return T.Select(stage + ahead < self.stages, stage + ahead, stage + ahead - self.stages) if ahead else stage

    def advance(self) -> None:
        if self._stage is not None:
            T.buffer_store(self._stage, self.stage(None, 1), [0])


@dataclass(eq=False)
class SharedLoader(Loader):
    """From a ring, a step ahead. So the next tile must have landed before this one's last step."""

    ring: Ring
    position: RingPosition

    def __post_init__(self) -> None:
        super().__post_init__()
        (self.prefetches if len(self.registers) > 1 else self.refills).extend([Access.SHARED_LOAD] * self._vectors)

    def begin(self) -> None:
        self._load(self.ring[0], 0)

    def prefetch(self, k: Expr, step: int) -> None:
        if len(self.registers) > 1:
            self._load_next(k, step)

    def refill(self, k: Expr, step: int, clamped: int = 0) -> None:
        if len(self.registers) == 1:
            self._load_next(k - 1, step)

    def _load_next(self, k: Expr, step: int) -> None:
        if (step + 1) % self.steps_for_each == 0:
            ahead, number = divmod((step + 1) // self.steps_for_each, len(self.registers))
            self._load(self.ring[self.position.stage(k, ahead)], number)


class DirectLoader(Loader):
    """Straight from global memory, a whole tile ahead."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refills += [Access.GLOBAL_LOAD] * self._vectors

    def begin(self) -> None:
        self.fill(0)

    def refill(self, k: Expr, step: int, clamped: int = 0) -> None:
        self._load(replace(self.tiles[k], clamped=clamped), step)


@dataclass(eq=False)
class PerWarpLoader(Loader):
    """Through a stage of the warp's own, by cp.async. `complete` waits for it."""

    warps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.lanes = self.emitter.target.warp_size
        self.stage = Ring.of(self.emitter, self.operand, self.warps)[T.get_thread_binding() // self.lanes]
        self.offsets = self._copy(0, 0, None).gathered_offsets()

    def refill(self, k: Expr, step: int, clamped: int = 0) -> None:
        """The lanes have met since they read the stage, at the instructions that took it."""
        self._copy(k, step, self.offsets).start()

    def _copy(self, k: Expr, step: int, offsets: Buffer | None) -> TileCopy:
        """A step at a time, so that a lane keeps to a few rows, and needs few addresses."""
        operand, depth = self.operand, self.emitter.step_depth
        at, shape = operand.index(0, step * depth), operand.index(operand.extent, depth)
        return TileCopy(self.tiles[k].part(at, shape), self.stage.part(at, shape), self.lanes, offsets)

    def complete(self) -> None:
        T.evaluate(T.sync_warp())  # Or ptxas may put the other operand's loads after the wait.
        T.evaluate(T.ptx_commit_group())
        T.evaluate(T.ptx_wait_group(0))
        T.evaluate(T.sync_warp())

    def load(self, step: int) -> Buffer:
        self._load(self.stage, step)
        return self.registers[step]
