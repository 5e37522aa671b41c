"""A block for each SM, which takes tile after tile: one thread loads by TMA, and warpgroups multiply."""

import tilelang.language as T

from ..intrinsics import WarpgroupEmitter
from ..intrinsics.emit._tilelang import Buffer, Expr
from .pipeline import Pipeline, load_tile
from .plan import Plan
from .staging import Ring, Tiles, alloc_ring, output_tile

WARPGROUP = 128
MOST_CONSUMERS = 2
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232
"""Two consuming warpgroups need some of the producer's share. A single one has enough."""


def persistent(plan: Plan[WarpgroupEmitter]) -> T.PrimFunc:
    problem, emitter, raster = plan.problem, plan.emitter, plan.raster
    consumers, blocks = emitter.threads // WARPGROUP, min(plan.blocks, raster.count)

    @T.macro
    def produce(block: Expr, pipeline: Pipeline, a: Tiles, b: Tiles, a_ring: Ring, b_ring: Ring) -> None:
        for turn in T.serial(T.ceildiv(raster.count - block, blocks)):
            row, col = raster.position(turn * blocks + block)
            for k in T.serial(plan.k_tiles):
                pipeline.acquire(plan.stage_bytes)
                load_tile(emitter, a[row, k], a_ring, pipeline)
                load_tile(emitter, b[col, k], b_ring, pipeline)
                pipeline.advance()

    @T.macro
    def consume(block: Expr, pipeline: Pipeline, a_ring: Ring, b_ring: Ring, C: Buffer) -> None:
        acc, epilogue = emitter.alloc_acc(), plan.epilogue()
        for turn in T.serial(T.ceildiv(raster.count - block, blocks)):
            if emitter._promotes:  # Its sums are in software, where clearing on the way would cost a select each.
                T.clear(acc)
            for k in T.serial(plan.k_tiles):
                pipeline.wait()
                emitter.mma(a_ring[pipeline.stage], b_ring[pipeline.stage], acc, clear=not emitter._promotes and k == 0)
                emitter.wait(acc, pending=1)
                if k > 0:
                    pipeline.release_previous()
                pipeline.advance()
            emitter.wait(acc)
            pipeline.release_previous()
            epilogue.store(acc, output_tile(emitter, C, *raster.position(turn * blocks + block)))
        epilogue.drain()

    @T.prim_func
    def tl_matmul(
        A: T.Tensor(problem.a_shape, problem.dtype.storage),
        B: T.Tensor(problem.b_shape, problem.dtype.storage),
        C: T.Tensor(problem.c_shape, problem.out.storage),
    ) -> None:
        T.annotate_pass_configs(plan.pass_configs)
        with T.Kernel(blocks, threads=emitter.threads + WARPGROUP) as block:
            a_ring, b_ring = alloc_ring(emitter, emitter._a, plan.stages), alloc_ring(emitter, emitter._b, plan.stages)
            pipeline = Pipeline(plan.stages, emitter.threads, problem.target.warp_size)
            T.pdl_trigger()  # The next kernel may start to set up, and this one waits here for the one before it.
            T.pdl_sync()
            if T.get_thread_binding() >= emitter.threads:
                if consumers > 1:
                    T.dec_max_nreg(PRODUCER_REGISTERS)
                if T.shuffle_elect(WARPGROUP):
                    produce(block, pipeline, Tiles(emitter._a, A), Tiles(emitter._b, B), a_ring, b_ring)
            else:
                if consumers > 1:
                    T.inc_max_nreg(CONSUMER_REGISTERS)
                consume(block, pipeline, a_ring, b_ring, C)

    return tl_matmul
