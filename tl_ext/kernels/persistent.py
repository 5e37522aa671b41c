"""A block for each SM, which takes tile after tile: one thread loads by TMA, and warpgroups multiply."""

import os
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
    problem, emitter, raster, cluster = plan.problem, plan.emitter, plan.raster, plan.cluster
    consumers, clusters = emitter.threads // WARPGROUP, min(plan.blocks // cluster, raster.count)
    lag = int(os.environ.get("X_LAG", 0)) and not emitter._promotes
    pdl = int(os.environ.get("X_PDL", 1))

    def turns(block: Expr) -> Expr:
        return T.ceildiv(raster.count - block // cluster, clusters)

    def position(block: Expr, turn: Expr) -> tuple[Expr, Expr]:
        row, col = raster.position(turn * clusters + block // cluster)
        return row * cluster + block % cluster, col

    @T.macro
    def produce(block: Expr, pipeline: Pipeline, a: Tiles, b: Tiles, a_ring: Ring, b_ring: Ring) -> None:
        for turn in T.serial(turns(block)):
            row, col = position(block, turn)
            for k in T.serial(plan.k_tiles):
                pipeline.acquire(a.operand.bytes + b.operand.bytes)
                load_tile(emitter, a[row, k], a_ring, pipeline.stage, pipeline.full[pipeline.stage])
                load_tile(emitter, b[col, k], b_ring, pipeline.stage, pipeline.full[pipeline.stage], cluster)
                pipeline.advance()

    @T.macro
    def consume(block: Expr, pipeline: Pipeline, a_ring: Ring, b_ring: Ring, C: Buffer) -> None:
        acc, epilogue = emitter.alloc_acc(), plan.epilogue()
        for turn in T.serial(turns(block)):
            if emitter._promotes:  # Its sums are in software, where clearing on the way would cost a select each.
                T.clear(acc)
            for k in T.serial(plan.k_tiles):
                pipeline.wait()
                emitter.mma(a_ring[pipeline.stage], b_ring[pipeline.stage], acc, clear=not emitter._promotes and k == 0)
                if lag:
                    emitter.wait(acc, 1)
                    if k > 0:
                        pipeline.release(pipeline.previous)
                else:
                    emitter.wait(acc)
                    pipeline.release(pipeline.stage)
                pipeline.advance()
            if lag:
                emitter.wait(acc)
                pipeline.release(pipeline.previous)
            epilogue.store(acc, output_tile(emitter, C, *position(block, turn)))
        epilogue.drain()

    @T.prim_func
    def tl_matmul(
        A: T.Tensor(problem.a_shape, problem.dtype.storage),
        B: T.Tensor(problem.b_shape, problem.dtype.storage),
        C: T.Tensor(problem.c_shape, problem.out.storage),
    ) -> None:
        T.annotate_pass_configs(plan.pass_configs)
        with T.Kernel(clusters * cluster, threads=emitter.threads + WARPGROUP, cluster_dims=cluster) as block:
            a_ring, b_ring = alloc_ring(emitter, emitter._a, plan.stages), alloc_ring(emitter, emitter._b, plan.stages)
            pipeline = Pipeline(plan.stages, emitter.threads // int(os.environ.get("X_REL", 32)), int(os.environ.get("X_REL", 32)), cluster)
            if pdl:
                T.pdl_trigger()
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
            if cluster > 1:
                T.cluster_sync()  # A block's barriers must outlive the other's last release.

    return tl_matmul
