"""A block for each tile of the output. Every warp multiplies one tile of K while the next ones are on their way."""

import tilelang.language as T

from ..intrinsics import WarpEmitter
from ..intrinsics.emit._tilelang import Expr
from ..intrinsics.emit.instruction import keep_order
from .feeds import Direct, Feed, Streamed
from .plan import Plan
from .staging import output_tile


def tiled(plan: Plan[WarpEmitter]) -> T.PrimFunc:
    problem, emitter, ahead = plan.problem, plan.emitter, plan.stages - 1
    steps, has_cp_async = list(range(emitter.k_steps)), "cp_async" in problem.target.features

    @T.macro
    def fetch(a: Feed, b: Feed, k: Expr) -> None:
        a.fetch(k)
        b.fetch(k)
        if has_cp_async:
            T.ptx_commit_group()
        keep_order(problem.target)

    @T.macro
    def land(a: Feed, b: Feed, k: Expr) -> None:
        keep_order(problem.target)
        a.land(k)
        b.land(k)

    @T.prim_func
    def tl_matmul(
        A: T.Tensor(problem.a_shape, problem.dtype.storage),
        B: T.Tensor(problem.b_shape, problem.dtype.storage),
        C: T.Tensor(problem.c_shape, problem.out.storage),
    ) -> None:
        T.annotate_pass_configs(plan.pass_configs)
        with T.Kernel(plan.raster.count, threads=emitter.threads) as block:
            if problem.target.is_amd:  # clang lets loads of restricted pointers pass `keep_order`.
                T.annotate_restrict_buffers(A, B)
            row, col = plan.raster.position(block)
            a = Streamed(plan, emitter._a, A, row)
            b = (Direct if problem.b_g2l_load else Streamed)(plan, emitter._b, B, col)
            acc = emitter.alloc_acc()
            T.clear(acc)
            for k in T.serial(ahead):
                fetch(a, b, k)
                land(a, b, k)
            for k in T.serial(plan.k_tiles):
                if has_cp_async:
                    T.ptx_wait_group(ahead - 1)
                T.sync_threads()  # Tile k has landed, and every warp has left the stage before it.
                fetch(a, b, k + ahead)
                for step in steps:
                    emitter.mma(a.load(k, step), b.load(k, step), acc)
                    b.refill(k + 1, step)
                land(a, b, k + ahead)
            emitter.stmatrix(acc, output_tile(emitter, C, row, col))

    return tl_matmul
