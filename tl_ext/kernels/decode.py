"""For a few rows, where reading the weight is all. Each warp takes its own tiles of K straight to registers."""

from dataclasses import replace

import tilelang.language as T

from ..intrinsics import WarpEmitter
from ..intrinsics.emit._tilelang import Buffer, Expr, held, import_source
from ..intrinsics.emit.copies import LOAD_ONCE
from ..intrinsics.layout.bits import ceil_div
from .feeds import Direct, Feed, Staged
from .formats.product import Product
from .launch import follow_predecessor, prefetch
from .sums import add_warps
from .work import Task, Work

_SMALL_A_BYTES = 2**18


@T.macro
def decode(work: Work[WarpEmitter]) -> None:
    plan, emitter, target = work.plan, work.plan.emitter, work.plan.problem.target
    threads = plan.stages * target.warp_size
    with T.Kernel(work.tasks, threads=threads) as block:
        if work.streams_weight:
            T.annotate_min_blocks_per_sm(plan.residents)
            import_source(LOAD_ONCE)
        task, warp = work.task(block), T.get_thread_binding() // target.warp_size
        walk = _Walk(work, task, block)
        if work.streams_weight:
            _prefetch(walk, warp)
        follow_predecessor(target)
        a, b = Staged(plan, task.a) if plan.stages_a else Direct(plan, task.a), Direct(plan, task.b)
        acc, product = emitter._alloc_sums(), work.product(task)
        T.clear(acc)
        for i in T.serial(warp, walk.count, plan.stages):
            k = walk.tile(i)
            _ask(task, a, b, product, k, is_whole=True)
            _multiply(a, b, product, k, acc)
        if walk.count < task.depth and warp == walk.count % plan.stages:
            _ask(task, a, b, product, walk.count, is_whole=False)
            _multiply(a, b, product, walk.count, acc)
        add_warps(emitter, plan.stages, acc, task.c, work.finish)


class _Walk:
    """The order in which a block takes the `count` tiles that lie wholly within K.

    Blocks start at different places, so that they do not all ask for the same lines of A at once.
    Past a size, they gain more by sharing those lines on the way.
    """

    def __init__(self, work: Work[WarpEmitter], task: Task, block: Expr) -> None:
        (m, _, k, _), plan = work.shape, work.plan
        self.task, self.count = task, held("whole", T.min(task.depth, k // plan.recipe.tile[2] - task.b.first))
        is_small = k <= T.truncdiv(_SMALL_A_BYTES // plan.problem.dtype.itemsize, m)
        turns = T.max(1, ceil_div(self.count, plan.stages))
        self.first = held("first", T.Select(is_small, T.truncmod(block, turns) * plan.stages, 0))

    def tile(self, i: Expr) -> Expr:
        return held("tile", self.first + i - T.Select(self.first + i < self.count, 0, self.count))


@T.macro
def _prefetch(walk: _Walk, i: Expr) -> None:
    if i < walk.count:
        k = walk.tile(i)
        prefetch(replace(walk.task.b[k], is_whole=True))
        if len(walk.task.scales) == 1:
            prefetch(walk.task.scales_of(k, is_whole=True)[0])


def _ask(task: Task, a: Feed, b: Feed, product: Product, k: Expr, *, is_whole: bool) -> None:
    for step in range(product.emitter.k_steps):
        b.refill(k, step, is_whole)
        a.refill(k, step, is_whole)
    product.load_scales(task.scales_of(k, is_whole))


def _multiply(a: Feed, b: Feed, product: Product, k: Expr, acc: Buffer) -> None:
    a.land(k)
    for step in range(product.emitter.k_steps):
        product.step(a.load(k, step), b.load(k, step), acc, step)
