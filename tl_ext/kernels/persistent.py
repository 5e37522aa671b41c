"""A block for each SM, which takes tile after tile. One warpgroup loads the operands, and the other warps use them."""

import tilelang.language as T

from ..intrinsics import TmemEmitter, WarpgroupEmitter
from ..intrinsics.emit._tilelang import Expr, named
from ..intrinsics.emit.descriptors import DescriptorEmitter
from ..intrinsics.emit.tmem import commit
from .launch import follow_predecessor, prefetch
from .pipeline import WARP, WARPGROUP, Pipeline
from .producer import Operands, produce
from .work import Work

MOST_CONSUMERS = 2
_PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232
"""Two consuming warpgroups need some of the producer's share. A single one has enough."""
_FOR_SCALES = 8
"""What each gives back to a producer that loads scales too."""
ACCUMULATORS = 2
"""In TMEM."""


@T.macro
def persistent(work: Work[DescriptorEmitter]) -> None:
    plan, in_tmem = work.plan, isinstance(work.plan.emitter, TmemEmitter)
    with T.Kernel(work.grid, threads=plan.emitter.threads + WARPGROUP + WARP * in_tmem) as block:
        if work.streams_weight:
            _prefetch(work, block)
        follow_predecessor(plan.problem.target)
        (_blackwell if in_tmem else _hopper)(work, block)


@T.macro
def _prefetch(work: Work[DescriptorEmitter], block: Expr) -> None:
    """The weight's first tiles, one for each warp, unless other blocks need the same."""
    task, warp = work.task(block), T.get_thread_binding() // WARP
    if work.shape.m <= work.plan.recipe.tile[0] and warp < T.min(task.depth, work.plan.stages):
        prefetch(task.b[warp])


@T.macro
def _hopper(work: Work[WarpgroupEmitter], block: Expr) -> None:
    """Warpgroups multiply into their registers, and store them."""
    plan, emitter, shares_registers = work.plan, work.plan.emitter, work.plan.emitter.threads > WARPGROUP
    operands = Operands(plan, emptiers=emitter.threads // WARP)
    tiles, more = operands.pipeline, _FOR_SCALES * bool(plan.scale_tiles)
    if T.get_thread_binding() >= emitter.threads:
        if shares_registers:
            T.dec_max_nreg(_PRODUCER_REGISTERS + MOST_CONSUMERS * more)
        produce(work, operands, block)
    else:
        if shares_registers:
            T.inc_max_nreg(CONSUMER_REGISTERS - more)
        acc, epilogue = emitter.alloc_acc(), plan.epilogue()
        if emitter._promotes:
            emitter._promotion(acc).alternate()
        operands.wait_for_panels()
        for turn in T.serial(work.turns(block)):
            task = work.task(block, turn)
            product = work.product(task)
            if emitter._promotes:  # Its sums are in software, where clearing on the way would cost a select each.
                T.clear(acc)
            for k in T.serial(task.depth):
                tiles.wait()
                product.mma(*operands.tiles(k), operands.scales, acc, not emitter._promotes and k == 0)
                product.wait(acc, pending=1)
                if k > 0:
                    tiles.release_previous()
                tiles.advance()
            product.wait(acc)
            tiles.release_previous()
            epilogue.store(acc, task.c, finish=work.finish)
        epilogue.drain()


@T.macro
def _blackwell(work: Work[TmemEmitter], block: Expr) -> None:
    """One warp multiplies into an accumulator in TMEM, while the first warps store the other."""
    plan, emitter, thread = work.plan, work.plan.emitter, T.get_thread_binding()
    operands = Operands(plan, emptiers=1)
    tiles, sums = operands.pipeline, Pipeline("sums", ACCUMULATORS, fillers=1, emptiers=emitter.threads // WARP)
    acc = named("acc", emitter._alloc_tmem(ACCUMULATORS))
    if thread >= emitter.threads + WARPGROUP:
        operands.wait_for_panels()
        for turn in T.serial(work.turns(block)):
            sums.acquire()
            for k in T.serial(work.task(block, turn).depth):
                tiles.wait()
                T.tcgen05_after_thread_sync()
                emitter._issue(*operands.tiles(k), acc, sums.stage, clear=k == 0)
                commit(tiles.empty)
                tiles.advance()
            commit(sums.full)
            sums.advance()
    elif thread >= emitter.threads:
        produce(work, operands, block)
    else:
        epilogue = plan.epilogue()
        for turn in T.serial(work.turns(block)):
            sums.wait()
            T.tcgen05_after_thread_sync()
            emitter._store(epilogue, acc, work.task(block, turn).c, finish=work.finish, stage=sums.stage)
            T.tcgen05_before_thread_sync()
            sums.advance()
            sums.release_previous()
        epilogue.drain()
    T.sync_threads()  # Then the first warp frees TMEM.
