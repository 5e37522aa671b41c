"""A block for each SM, which takes tile after tile. A producer warpgroup loads the operands for the consumers."""

from math import prod
from typing import TypeVar

import tilelang.language as T

from ...intrinsics import TmemEmitter, WarpgroupEmitter
from ...intrinsics.emit import COLUMNS, MAX_BOX, DescriptorEmitter, Expr, Op, macro_method, named
from ...intrinsics.isa import mmas_on
from ..desc import GemmDesc, Shape
from ..pdl import follow_predecessor, prefetch
from ..pipeline import WARP, WARPGROUP, Pipeline
from ..producer import BESIDE_BARRIERS, Producer
from ..scheduler import TileScheduler
from .base import ALIGNMENT, GemmKernel

E = TypeVar("E", bound=DescriptorEmitter, covariant=True)
_MOST_CONSUMERS = 2
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232
"""Two consumer warpgroups need some of the producer's share. A single one has enough."""
_FOR_SCALES = 8
"""What each gives back to a producer that loads scales too."""
_LOOP_REGISTERS = 24
"""What a consumer needs beside its accumulator."""
_TMEM_STAGES = 2


def obstacle(desc: GemmDesc) -> str | None:
    """Why no persistent kernel can serve it, if so."""
    rows = mmas_on(desc.target, "warpgroup") + mmas_on(desc.target, "tmem")
    if not rows:
        return f"{desc.target} has no wgmma or tcgen05"
    row = next((row for row in rows if (row.dtype, row.accum) == (desc.dtype, desc.accum)), None)
    if row is None:
        return f"it does not sum {desc.dtype} in {desc.accum}"
    if desc.format.group and row.unit == "tmem":
        return "its sums are not in registers, where a group's scales are applied"
    if "direct" in desc.staging:
        return "it reads its operands from shared memory, not from registers"
    if (desc.a_transposed or not (desc.b_transposed or desc.b_preshuffle)) and not row.transposes:
        return f"it reads {desc.dtype} only with K contiguous"
    if "tma" in desc.target.features and not desc.rows_are_aligned:
        return "TMA needs the rows of A and B to be multiples of 16 bytes"
    return None


class _PersistentKernel(GemmKernel[E]):
    def validate(self) -> None:
        if why := obstacle(self.desc):
            raise ValueError(f"the persistent schedule cannot serve this problem: {why}")
        emitter, (_, b) = self.emitter, self.operands
        emitter.require(emitter.threads <= _MOST_CONSUMERS * WARPGROUP, "the persistent schedule takes at most 8 warps")
        if isinstance(emitter, TmemEmitter):
            emitter.require(_TMEM_STAGES * emitter.columns <= COLUMNS, f"TMEM must hold {_TMEM_STAGES} accumulators")
        else:
            registers = emitter.partition.registers * self.desc.accum.itemsize // 4 + _LOOP_REGISTERS
            emitter.require(registers <= _CONSUMER_REGISTERS, "the accumulator leaves too few registers")
        emitter.require(not b.order or b.shape[1] <= MAX_BOX, "K is too deep for TMA")
        for operand in self.operands:
            if not operand.order:
                emitter.swizzle_pattern(operand, (operand.shape[0], operand.shape[1]))
        super().validate()

    @property
    def avoids_edges(self) -> bool:  # type: ignore[override]
        """TMA takes several times as long to fill a row past an edge as to load one."""
        return not self.desc.shape

    @property
    def shared_bytes(self) -> int:
        if not self.scale_tiles:
            return super().shared_bytes
        scales = (prod(shape) * self.desc.format.scale.itemsize for shape, _ in self.scale_tiles.values())
        rings = [self.config.stages * size for size in (*(operand.bytes for operand in self.operands), *scales)]
        sizes = *(size for size in rings if size > BESIDE_BARRIERS), self.epilogue().shared_bytes
        return ALIGNMENT + sum(size + -size % ALIGNMENT for size in sizes)

    def grid(self, shape: Shape, work_tiles: Expr) -> Expr:
        if self.desc.resident_k:
            return super().grid(shape, work_tiles)
        return (min if isinstance(work_tiles, int) else T.min)(work_tiles, self.blocks)

    @macro_method
    def _begin(self, scheduler: TileScheduler) -> None:
        """Prefetches the weight's first tiles, one for each warp, unless other blocks need the same."""
        if self.evicts_weight:
            tile, warp = scheduler.tile(), T.get_thread_binding() // WARP
            if scheduler.shape.m <= self.config.tile[0] and warp < T.min(tile.k_tiles, self.config.stages):
                prefetch(tile.b[warp])
        follow_predecessor(self.target)


class HopperKernel(_PersistentKernel[WarpgroupEmitter]):
    """Consumer warpgroups multiply into their registers, and store them."""

    emitter_type = WarpgroupEmitter

    @macro_method
    def mainloop(self, scheduler: TileScheduler, op: Op | None) -> None:
        emitter, more = self.emitter, _FOR_SCALES * bool(self.scale_tiles)
        with T.Kernel(scheduler.grid, threads=emitter.threads + WARPGROUP):
            self._begin(scheduler)
            producer = Producer(scheduler, consumers=emitter.threads // WARP)
            if T.get_thread_binding() >= emitter.threads:
                if emitter.threads > WARPGROUP:
                    T.dec_max_nreg(_PRODUCER_REGISTERS + _MOST_CONSUMERS * more)
                producer.run()
            else:
                if emitter.threads > WARPGROUP:
                    T.inc_max_nreg(_CONSUMER_REGISTERS - more)
                self._consume(scheduler, producer, op)

    @macro_method
    def _consume(self, scheduler: TileScheduler, producer: Producer, op: Op | None) -> None:
        emitter, pipeline = self.emitter, producer.pipeline
        acc, epilogue = emitter.alloc_acc(ping_pong=True), self.epilogue()
        producer.wait_for_resident()
        for tile in scheduler.tiles():
            step = self.step(scheduler, tile)
            if emitter.promotes:  # It accumulates in software, where clearing on the way would cost a select each.
                T.clear(acc)
            for k in T.serial(tile.k_tiles):
                pipeline.wait()
                step.wgmma(*producer.tiles(k), producer.scales, acc, not emitter.promotes and k == 0)
                emitter.wait(acc, pending=1)
                if k > 0:
                    pipeline.release_previous()
                pipeline.advance()
            emitter.wait(acc)
            pipeline.release_previous()
            emitter.store(epilogue, acc, tile.c, op=op)
        epilogue.drain()


class BlackwellKernel(_PersistentKernel[TmemEmitter]):
    """One warp multiplies into an accumulator in TMEM, while the first warps store the other."""

    emitter_type = TmemEmitter

    @macro_method
    def mainloop(self, scheduler: TileScheduler, op: Op | None) -> None:
        emitter = self.emitter
        with T.Kernel(scheduler.grid, threads=emitter.threads + WARPGROUP + WARP):
            self._begin(scheduler)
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
                for wave in scheduler.waves():
                    accs.wait()
                    T.tcgen05_after_thread_sync()
                    emitter.store(epilogue, acc, scheduler.tile(wave).c, op=op, stage=accs.stage)
                    T.tcgen05_before_thread_sync()
                    accs.advance()
                    accs.release_previous()
                epilogue.drain()
            T.sync_threads()  # Then the first warp frees TMEM.
