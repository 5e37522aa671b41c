"""For a few rows, where reading the weight is all. Each warp takes its own tiles of K straight to registers."""

import tilelang.language as T

from ..intrinsics import WarpEmitter
from ..intrinsics.emit.epilogue import Epilogue
from ..intrinsics.emit.view import View
from ..intrinsics.emit.warp import multiply_step
from ..intrinsics.layout.bits import ceil_div
from .feeds import Direct
from .launch import follow_predecessor, prefetch
from .sums import WIDTH, add_shares
from .work import Work


@T.macro
def decode(work: Work[WarpEmitter]) -> None:
    plan, emitter, target = work.plan, work.plan.emitter, work.plan.problem.target
    steps, threads = list(range(emitter.k_steps)), plan.stages * target.warp_size
    with T.Kernel(work.tasks, threads=threads) as block:
        task, warp = work.task(block), T.get_thread_binding() // target.warp_size
        if "pdl" in target.features:
            prefetch(task.b, T.min(task.depth, plan.stages))
        follow_predecessor(target)
        a, b, acc = Direct(plan, task.a), Direct(plan, task.b), emitter._alloc_sums()
        T.clear(acc)
        for k in T.serial(warp, task.depth, plan.stages):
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
            i = turn * threads + T.get_thread_binding()
            if i < rows * across and task.c.contains((i // across, 0)):
                add_shares(shares, task.c, (i // across, i % across * WIDTH), work.finish)
