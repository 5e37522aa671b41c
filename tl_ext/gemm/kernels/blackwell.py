"""sm_100a's persistent schedule."""

import tilelang.language as T

from ...intrinsics import TmemEmitter
from ...intrinsics.emit import COLUMNS, macro_method, named
from ..epilogue import FusedOps
from ..pipeline import WARP, WARPGROUP, Pipeline
from ..producer import Producer
from ..scheduler import TileScheduler
from .persistent import PersistentKernel

_TMEM_STAGES = 2


class BlackwellKernel(PersistentKernel[TmemEmitter]):
    """One warp multiplies into an accumulator in TMEM, while the first warps store the other."""

    emitter_type = TmemEmitter

    @macro_method
    def mainloop(self, scheduler: TileScheduler, op: FusedOps) -> None:
        emitter = self.emitter
        with T.Kernel(scheduler.grid, threads=emitter.threads + WARPGROUP + WARP):
            scheduler.start()
            producer = Producer(scheduler, consumers=1)
            accs = Pipeline("accs", _TMEM_STAGES, producers=1, consumers=emitter.threads // WARP)
            tiles, acc = producer.pipeline, named("acc", emitter.alloc_stages(_TMEM_STAGES))
            if T.get_thread_binding() >= emitter.threads + WARPGROUP:
                producer.wait_for_resident()
                for wave in scheduler.waves():
                    accs.acquire()
                    for k in T.serial(scheduler.tile(wave).k_tiles):
                        tiles.wait()
                        T.tcgen05_after_thread_sync()
                        emitter.issue(*producer.tiles(k), acc, accs.stage, clear=k == 0)
                        emitter.commit(tiles.empty)
                        tiles.advance()
                    emitter.commit(accs.full)
                    accs.advance()
            elif T.get_thread_binding() >= emitter.threads:
                producer.run()
            else:
                epilogue = self.epilogue()
                self.prefetch_weight(scheduler)
                for wave in scheduler.waves():
                    accs.wait()
                    T.tcgen05_after_thread_sync()
                    tile = scheduler.tile(wave)
                    emitter.store(epilogue, acc, tile.c, op=op.of(tile.expert), stage=accs.stage)
                    T.tcgen05_before_thread_sync()
                    accs.release()
                    accs.advance()
                epilogue.drain()
            T.sync_threads()  # Then the first warp frees TMEM.

    def validate(self) -> None:
        super().validate()
        self.emitter.require(self.emitter.threads <= 2 * WARPGROUP, "the persistent schedule takes at most 8 warps")
        self.emitter.require(
            _TMEM_STAGES * self.emitter.columns <= COLUMNS, f"TMEM must hold {_TMEM_STAGES} accumulators"
        )
