"""Every warp multiplies one tile of K while the next ones are on their way.

A block has one tile of the output, or several that share its resident operand.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import tilelang.language as T

from ...intrinsics.emit import (
    Access,
    Buffer,
    Epilogue,
    View,
    WarpEmitter,
    at_least_once,
    branches,
    held,
    interleave,
    macro_method,
    python_range,
)
from ..config import GemmConfig
from ..epilogue import FusedOps
from ..loaders import Loader
from ..scheduler import TileScheduler, WorkTile
from ..stream import Rings
from .base import ALIGNMENT, GemmKernel

_WIDTHS = 4
"""Each has a loop of its own, which takes time to build."""


@dataclass(frozen=True)
class TiledKernel(GemmKernel[WarpEmitter]):
    is_swapped: bool = False
    """For a narrower copy of one that is."""

    emitter_type, evicts_weight, starts_early = WarpEmitter, False, False

    @macro_method
    def mainloop(self, scheduler: TileScheduler, op: FusedOps) -> None:
        with T.Kernel(scheduler.grid, threads=self.emitter.threads):
            if self.target.is_amd:
                self.prepare_for_clang(scheduler)
            if self.desc.resident_k:
                for tile in scheduler.tiles():
                    self._work(scheduler, tile, op)
                    T.sync_threads()  # Every warp has left the rings.
            else:
                self._work(scheduler, scheduler.only_tile(), op)

    @macro_method
    def _work(self, scheduler: TileScheduler, tile: WorkTile, op: FusedOps) -> None:
        rings = Rings(scheduler, tile)
        acc, epilogue = self.emitter.alloc_acc(local=True), self.epilogue()
        rings.begin(tile.wave)
        for narrow in self._at_width(tile):
            narrow.multiply(scheduler, tile, rings, acc)
        for ops in op.of(tile.expert).with_plain_branch():
            self.emitter.store(epilogue, acc, self._output(tile), op=ops)
        epilogue.drain()

    @macro_method
    def multiply(self, scheduler: TileScheduler, tile: WorkTile, rings: Rings, into: Buffer) -> None:
        a, b = rings.loader(self.emitter, self.operands[0]), rings.loader(self.emitter, self.operands[1])
        acc, step, last = self.emitter.alloc_acc(local=True), self.step(scheduler, tile), self.emitter.k_steps - 1
        T.clear(acc)
        a.begin()
        b.begin()
        step.load_scales(rings.scales(0))
        for k in at_least_once(rings.count) if self.target.is_amd else T.unroll(rings.count, unroll_factor=1):
            for i in python_range(last + 1):
                if i == last:
                    rings.wait()
                a.prefetch(k, i)
                b.prefetch(k, i)
                rings.issue(k, i)
                step.mma(a.load(i), b.load(i), acc, i)
                a.refill(k + 1, i)
                b.refill(k + 1, i)
                if self.target.is_amd:
                    self._interleave(a, b, rings.accesses(i))
            rings.advance()
            step.load_scales(rings.scales(k + 1))
        rings.drain()  # Before the zeros below, which ptxas would otherwise write in every pass.
        for r in T.unroll(into.shape[0]):
            into[r] = acc[r] if r < acc.shape[0] else 0

    def _interleave(self, a: Loader, b: Loader, copies: list[Access]) -> None:
        """A step's memory instructions, in their order above."""
        interleave(self.emitter.products, [*a.prefetches, *b.prefetches, *copies, *a.refills, *b.refills])

    def emitter_options(self) -> dict[str, Any]:
        """NVIDIA's second operand takes the tokens in eights, and its first only in sixteens."""
        (a, b), rows = self.desc.staging, self.config.tile[0] // self.config.warps[0]
        direct = {"a_g2l_load": a == "direct" and not self.desc.a_transposed, "b_g2l_load": b == "direct"}
        return direct | {"swap_operands": self.is_swapped or (self._can_cut and rows % 16 == 8)}

    def epilogue(self) -> Epilogue:
        return self.emitter.epilogue(self.stored.itemsize, 32 if self.overlays_rings else 8, self.gated)

    def validate_launch(self, config: GemmConfig) -> None:
        self.emitter.require(not config.multicast, "multicast is for Hopper's clusters")
        self.emitter.require(config.width <= self.config.tile[0] * self.cuts_rows, f"it has no width of {config.width}")

    @property
    def pass_configs(self) -> dict[str, Any]:
        return super().pass_configs | {"tl.disable_shared_memory_reuse": not self.overlays_rings}

    @property
    def overlays_rings(self) -> bool:
        """Whether the epilogue's slots take their place."""
        return not (self.target.is_amd or self.desc.resident_k)

    @property
    def shared_bytes(self) -> int:
        rings, slots = self.resident_bytes + self.config.stages * self.stage_bytes, self.epilogue().shared_bytes
        rings += sum(self.scale_ring_bytes)
        if self.overlays_rings:
            return max(rings, slots) + ALIGNMENT
        return rings + slots + 3 * ALIGNMENT * (not self.target.is_amd)

    @cached_property
    def cuts_rows(self) -> bool:
        """With few rows, the way to a width's loop would take longer than it saves."""
        return self._can_cut and self.emitter.partition.repeats[0] > 2

    @property
    def _can_cut(self) -> bool:
        return self.desc.staging == ("streamed", "streamed") and not (self.desc.a_transposed or self.target.is_amd)

    @property
    def row_unit(self) -> int:
        """An instruction's for each warp along M, or two where there are many."""
        repeats = self.emitter.partition.repeats[0]
        return self.config.tile[0] // (repeats // 2 if repeats > 8 and repeats % 2 == 0 else repeats)

    @cached_property
    def widths(self) -> list[int]:
        every = list(range(self.row_unit, self.config.tile[0] + 1, self.row_unit))
        return every[-_WIDTHS if self.cuts_rows else -1 :]

    def _at_width(self, tile: WorkTile) -> Iterator["TiledKernel"]:
        """A branch for each width, with a kernel whose tile has no more rows."""
        for width in branches(tile.width, self.widths_in_use):
            yield TiledKernel(self.desc, replace(self.config, tile=(width, *self.config.tile[1:])), self.emitter.swaps)

    def _output(self, tile: WorkTile) -> View:
        """The warps share the width that was multiplied evenly, so each sees C moved up to meet its accumulator."""
        if tile.width is None:
            return tile.c
        (down, _), (height, _) = self.emitter.partition.units, self.emitter.partition.unit_shape
        rows, own = tile.width if tile.c.rows is None else tile.c.rows, T.max(tile.width, self.widths[0]) // down
        number = self.emitter.partition.unit_origin(T.get_thread_binding())[0] // height
        up = held("up", number * (height - own))
        return replace(tile.c.part((-up, 0), tile.c.shape), rows=held("end", up + T.min(rows, (number + 1) * own)))
