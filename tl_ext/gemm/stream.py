"""Keeps a ring in shared memory filled, for a kernel whose threads all copy."""

from dataclasses import dataclass, field, replace
from math import gcd
from operator import sub

import tilelang.language as T

from ..intrinsics.emit import (
    MOST_UNROLLED,
    Access,
    Expr,
    Operand,
    Ring,
    TileCopy,
    TileIterator,
    View,
    WarpEmitter,
    held,
    in_scalar,
    macro_method,
    named,
    sync_shared,
)
from .desc import CopyPath
from .loaders import DirectLoader, Loader, RingPosition, SharedLoader
from .scheduler import TileScheduler, WorkTile
from .tiles import OperandTiles, ScaleTiles

_BURSTS = 2
"""Of cp.async, for each tile. One would hold up ldmatrix, and ptxas pads each with three idle loads."""


class Stream:
    """Of `count` tiles, by cp.async if the target and the rows allow. Those past the last hold zeros.

    On AMD a tile first waits in registers for a whole pass of the mainloop, unless its rows are very ragged.
    """

    def __init__(self, emitter: WarpEmitter, tiles: OperandTiles | ScaleTiles, count: Expr, ring: Ring) -> None:
        self.tiles, self.count, self.ring, threads = tiles, count, ring, emitter.threads
        copy = TileCopy(first := tiles[0], ring[0], threads)
        has_iterator = TileIterator.serves(first, threads, copy.width)
        iterator = TileIterator(first, threads, copy.width) if has_iterator else None
        self.copy, self.held = replace(copy, offsets=copy.gathered_offsets(), iterator=iterator), None
        self.is_asynchronous = copy.in_words and "cp_async" in emitter.target.features
        if copy.in_words and not self.is_asynchronous and copy.turns <= MOST_UNROLLED:
            self.held = named("held", T.alloc_local((copy.turns * copy.width,), first.dtype))

    def begin(self) -> None:
        if self.held is not None:
            self.copy.load(self.held)
            self._advance(0)

    def issue(self, k: Expr, stage: Expr, part: int = 0, parts: int = 1) -> None:
        """Sends the next part of the next tile, `k`. With no branch, compilers can mix this with the products."""
        read = k + (self.held is not None)
        source, target = replace(self.tiles[read], exists=read < self.count), self.ring[stage]
        copy = replace(self.copy, source=source, target=target, part=(part, parts))
        if self.held is not None:
            copy.store(self.held)
            copy.load(self.held)
        else:
            (copy.start if self.is_asynchronous else copy.run)()
        if part == parts - 1:
            self._advance(read)

    def _advance(self, k: Expr) -> None:
        if self.copy.iterator:
            by = list(map(sub, self.tiles[k + 1].origin, self.tiles[k].origin))
            self.copy.iterator.advance(by, k + 1 < self.count)


@dataclass(frozen=True, eq=False)
class _OpaqueRing(Ring):
    """For clang, which would mix the stage into the swizzle, and compute each access's address anew."""

    zero: Expr = field(default_factory=lambda: in_scalar("zero", 0))

    def __getitem__(self, stage: Expr) -> View:
        return super().__getitem__(stage + self.zero)


class Rings:
    """A work tile's operands and scales in shared memory, with the barrier that guards them."""

    def __init__(self, scheduler: TileScheduler, tile: WorkTile) -> None:
        kernel, self.count = scheduler.kernel, held("k_tiles", tile.k_tiles)
        self.kernel, self.tile, self.stages, self.steps = kernel, tile, kernel.config.stages, kernel.emitter.k_steps
        self.has_cp_async = "cp_async" in kernel.target.features
        a = replace(tile.a, rows=tile.width) if tile.a.rows is None else tile.a
        self.operands = {
            each.operand.name: Stream(
                kernel.emitter,
                each,
                self.count,
                (_OpaqueRing if kernel.target.is_amd else Ring).of(
                    kernel.emitter, each.operand, kernel.stages_of(each.operand)
                ),
            )
            for each in (a, tile.b)
            if kernel.path(each.operand) != "direct"
        }
        self.scale_streams = [
            Stream(kernel.emitter, tiles, self.count, kernel.scale_ring(name))
            for name, tiles in zip(kernel.scale_tiles, tile.scale_tiles, strict=True)
        ]
        self.streams = [*self._on("streamed"), *self.scale_streams]
        counts = dict.fromkeys([self.stages, *(each.ring.stages for each in self.operands.values())])
        self.positions = {count: RingPosition(count, is_counted=self.has_cp_async) for count in counts}
        self.position = self.positions[self.stages]

    def _on(self, path: CopyPath) -> list[Stream]:
        return [self.operands[each.name] for each in self.kernel.operands_on(path)]

    def loader(self, emitter: WarpEmitter, operand: Operand) -> Loader:
        """For an emitter that may take only A's first rows."""
        tiles, stream = replace(self.tile.of(operand), operand=operand), self.operands.get(operand.name)
        if stream is None:
            return DirectLoader(emitter, tiles)
        return SharedLoader(emitter, tiles, stream.ring, self.positions[stream.ring.stages])

    def scales(self, k: Expr) -> list[View]:
        """Those of the tile that the mainloop is at."""
        return [stream.ring[self.position.stage(k)] for stream in self.scale_streams]

    def advance(self) -> None:
        """At the end of each of its passes."""
        for position in self.positions.values():
            position.advance()

    @macro_method
    def begin(self, wave: Expr) -> None:
        """Waits for the first tile. A block's first work tile also brings the resident operand."""
        for resident in self._on("resident"):
            if wave == 0:
                resident.begin()
                position = RingPosition(resident.ring.stages, is_counted=self.has_cp_async)
                for k in T.serial(self.count):
                    resident.issue(k, position.stage(k))
                    position.advance()
        for stream in self.streams:
            stream.begin()
        for k in T.unroll(self.stages - 1, unroll_factor=1):
            for each in self.streams:
                each.issue(k, self.position.stage(k))
            self._commit()
            self.position.advance()
        self.issue(-1, self.steps - 1)
        self.position.advance()
        if len(self.operands) > 0:
            self._meet(self.stages - 2)

    def issue(self, k: Expr, step: int) -> None:
        """A step's share of a later tile. The last step begins the one that takes the stage of `k`."""
        parts = self.steps if self.kernel.target.is_amd else gcd(self.steps, _BURSTS)
        ahead, place = divmod(step + 1 + (self.stages - 1) * self.steps, self.steps)
        if place * parts % self.steps == 0:
            for stream in self.streams:
                stream.issue(k + ahead, self.position.stage(k, ahead), place * parts // self.steps, parts)

    def accesses(self, step: int) -> list[Access]:
        """Those of `issue`, on AMD."""
        shares = (replace(stream.copy, part=((step + 1) % self.steps, self.steps)).share for stream in self.streams)
        return [Access.SHARED_STORE, Access.GLOBAL_LOAD] * sum(end - start for start, end in shares)

    def wait(self) -> None:
        """Before the last step. Then the next tile has landed, and every warp has the rest of this one in registers."""
        if self.streams:
            self._commit()
            self._meet(self.stages - 2)

    def drain(self) -> None:
        """Then nothing reads or writes them."""
        if self.streams and self.has_cp_async:
            self._commit()
            self._meet(0)

    def _commit(self) -> None:
        if self.has_cp_async:
            T.evaluate(T.ptx_commit_group())

    def _meet(self, pending: int) -> None:
        if self.has_cp_async:
            T.evaluate(T.ptx_wait_group(pending))
        T.evaluate(sync_shared() if self.kernel.target.is_amd else T.sync_threads())
