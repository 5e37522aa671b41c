"""For a few rows, where reading the weight is all. Each warp takes its own tiles of K straight to registers."""

import tilelang.language as T

from ..intrinsics import WarpEmitter
from ..intrinsics.emit._tilelang import Expr, held, import_source
from ..intrinsics.emit.copies import LOAD_ONCE
from ..intrinsics.emit.epilogue import Epilogue
from ..intrinsics.emit.view import View
from ..intrinsics.emit.warp import multiply_step
from ..intrinsics.layout.bits import ceil_div
from .feeds import Direct
from .launch import follow_predecessor, prefetch
from .raster import divide
from .sums import WIDTH, add_shares
from .work import Work

_SMALL_A_BYTES = 2**18


def _first_tile(work: Work[WarpEmitter], block: Expr, depth: Expr) -> Expr:
    """Blocks start at different places along K, so that they do not all ask for the same lines of A at once.

    Past a size, they gain more by sharing those lines on the way.
    """
    (m, _, k, _), warps = work.shape, work.plan.stages
    is_small = k <= T.truncdiv(_SMALL_A_BYTES // work.plan.problem.dtype.itemsize, m)
    return T.Select(is_small, T.truncmod(block, ceil_div(depth, warps)) * warps, 0)


@T.macro
def decode(work: Work[WarpEmitter]) -> None:
    plan, emitter, target = work.plan, work.plan.emitter, work.plan.problem.target
    steps, threads = list(range(emitter.k_steps)), plan.stages * target.warp_size
    with T.Kernel(work.tasks, threads=threads) as block:
        task, warp = work.task(block), T.get_thread_binding() // target.warp_size
        first = held("first", _first_tile(work, block, task.depth))
        if work.streams_weight:
            import_source(LOAD_ONCE)
            prefetch(task.b, first, plan.stages)
        follow_predecessor(target)
        a, b, acc = Direct(plan, task.a), Direct(plan, task.b), emitter._alloc_sums()
        T.clear(acc)
        for i in T.serial(first + warp, first + task.depth, plan.stages):
            k = held("tile", T.Select(i < task.depth, i, i - task.depth))
            for step in steps:
                b.refill(k, step)
                a.refill(k, step)
            for step in steps:
                multiply_step(emitter, a.load(k, step), b.load(k, step), acc)

        shares = T.alloc_shared((plan.stages, *task.c.shape), acc.dtype)
        mine = View(shares, (warp, 0, 0), task.c.shape)
        Epilogue(emitter._partition, target, mine.itemsize).store(acc, mine)
        T.sync_threads()
        rows, across = task.c.shape[0], task.c.shape[1] // WIDTH
        for turn in T.unroll(ceil_div(rows * across, threads)):
            row, col = divide(turn * threads + T.get_thread_binding(), across)
            if row < rows and task.c.contains((row, 0)):
                add_shares(shares, task.c, (row, col * WIDTH), work.finish)
