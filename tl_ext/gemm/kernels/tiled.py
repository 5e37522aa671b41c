"""Every warp multiplies one tile of K while the next ones are on their way.

A block has one tile of the output, or several that share its resident operand.
"""

from typing import Any

import tilelang.language as T

from ...intrinsics.emit import Expr, WarpEmitter, keep_order, macro_method, python_range
from ..epilogue import FusedOps
from ..loaders import LOADERS, Loader
from ..scheduler import TileScheduler, WorkTile
from ..tiles import OperandTiles
from .base import GemmKernel


class TiledKernel(GemmKernel[WarpEmitter]):
    emitter_type, evicts_weight, starts_early = WarpEmitter, False, False

    @macro_method
    def mainloop(self, scheduler: TileScheduler, op: FusedOps) -> None:
        with T.Kernel(scheduler.grid, threads=self.emitter.threads):
            if self.target.is_amd:  # clang lets loads of restricted pointers pass `keep_order`.
                T.annotate_restrict_buffers(scheduler.a, scheduler.b)
                if self._spills_if_unrolled:
                    T.annotate_compile_flags(["-fno-unroll-loops"])
            if self.desc.resident_k:
                for tile in scheduler.tiles():
                    self._multiply(scheduler, tile, op)
                    T.sync_threads()  # Every warp has left the rings.
            else:
                self._multiply(scheduler, scheduler.only_tile(), op)

    @macro_method
    def _multiply(self, scheduler: TileScheduler, tile: WorkTile, op: FusedOps) -> None:
        a, b, ahead = self._loader(tile, tile.a), self._loader(tile, tile.b), self.config.stages - 1
        a.begin(tile.wave)
        b.begin(tile.wave)
        acc, epilogue, step = self.emitter.alloc_acc(), self.epilogue(), self.step(scheduler, tile)
        T.clear(acc)
        for k in T.serial(ahead):
            self._issue(a, b, k)
            self._complete(a, b, k)
        is_rolled = self._spills_if_unrolled and not self.target.is_amd
        for k in T.unroll(tile.k_tiles, unroll_factor=1) if is_rolled else T.serial(tile.k_tiles):
            step.load_scales(tile.scales(k))
            if self.stage_bytes > 0 or (self.resident_bytes > 0 and k == 0):
                if "cp_async" in self.target.features:
                    T.ptx_wait_group(ahead - 1)
                T.sync_threads()  # Tile k has landed, and every warp has left the stage before it.
            self._issue(a, b, k + ahead)
            for i in python_range(self.emitter.k_steps):
                step.mma(a.load(k, i), b.load(k, i), acc, i)
                a.refill(k + 1, i)
                b.refill(k + 1, i)
            self._complete(a, b, k + ahead)
        self.emitter.store(epilogue, acc, tile.c, op=op.of(tile.expert))
        epilogue.drain()

    def emitter_options(self) -> dict[str, Any]:
        a, b = self.desc.staging
        return {"a_g2l_load": a == "direct" and not self.desc.a_transposed, "b_g2l_load": b == "direct"}

    @property
    def _spills_if_unrolled(self) -> bool:
        """Compilers unroll the loop over K, and keep the masks and addresses of all its passes in registers."""
        return self.desc.staging[0] == "direct" or (self.target.is_amd and "resident" in self.desc.staging)

    def _loader(self, tile: WorkTile, tiles: OperandTiles) -> Loader:
        return LOADERS[self.path(tiles.operand)](self.emitter, tiles, tile.k_tiles, self.stages_of(tiles.operand))

    @macro_method
    def _issue(self, a: Loader, b: Loader, k: Expr) -> None:
        a.issue(k)
        b.issue(k)
        if "cp_async" in self.target.features:
            T.ptx_commit_group()
        keep_order(self.target)

    def _complete(self, a: Loader, b: Loader, k: Expr) -> None:
        keep_order(self.target)
        a.complete(k)
        b.complete(k)
