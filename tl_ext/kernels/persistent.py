"""A block for each SM, which takes tile after tile. One warpgroup loads the operands, and the other warps use them."""

import tilelang.language as T

from ..intrinsics import TmemEmitter, WarpgroupEmitter
from ..intrinsics.emit._tilelang import Buffer, Expr, named
from ..intrinsics.emit.descriptors import DescriptorEmitter
from ..intrinsics.emit.tmem import commit
from .pipeline import WARP, WARPGROUP, Pipeline
from .plan import Plan
from .producer import Operands, produce
from .staging import output_tile

MOST_CONSUMERS = 2
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232
"""Two consuming warpgroups need some of the producer's share. A single one has enough."""
ACCUMULATORS = 2
"""In TMEM."""


def persistent(plan: Plan[DescriptorEmitter]) -> T.PrimFunc:
    problem, in_tmem = plan.problem, isinstance(plan.emitter, TmemEmitter)
    roles = _blackwell if in_tmem else _hopper

    @T.prim_func
    def tl_matmul(
        A: T.Tensor(problem.a_shape, problem.dtype.storage),
        B: T.Tensor(problem.b_shape, problem.dtype.storage),
        C: T.Tensor(problem.c_shape, problem.out.storage),
    ) -> None:
        T.annotate_pass_configs(plan.pass_configs)
        with T.Kernel(plan.grid, threads=plan.emitter.threads + WARPGROUP + WARP * in_tmem) as block:
            T.pdl_trigger()  # The next kernel may start to set up, and this one waits here for the one before it.
            T.pdl_sync()
            roles(plan, A, B, C, block)

    return tl_matmul


@T.macro
def _hopper(plan: Plan[WarpgroupEmitter], A: Buffer, B: Buffer, C: Buffer, block: Expr) -> None:
    """Warpgroups multiply into their registers, and store them."""
    emitter, shares_registers = plan.emitter, plan.emitter.threads > WARPGROUP
    operands = Operands(plan, A, B, emptiers=emitter.threads // WARP)
    tiles = operands.pipeline
    if T.get_thread_binding() >= emitter.threads:
        if shares_registers:
            T.dec_max_nreg(PRODUCER_REGISTERS)
        produce(operands, block)
    else:
        if shares_registers:
            T.inc_max_nreg(CONSUMER_REGISTERS)
        acc, epilogue = emitter.alloc_acc(), plan.epilogue()
        for turn in T.serial(plan.turns(block)):
            if emitter._promotes:  # Its sums are in software, where clearing on the way would cost a select each.
                T.clear(acc)
            for k in T.serial(plan.k_tiles):
                tiles.wait()
                emitter.mma(*operands.tiles, acc, clear=not emitter._promotes and k == 0)
                emitter.wait(acc, pending=1)
                if k > 0:
                    tiles.release_previous()
                tiles.advance()
            emitter.wait(acc)
            tiles.release_previous()
            epilogue.store(acc, output_tile(emitter, C, *plan.position(block, turn)))
        epilogue.drain()


@T.macro
def _blackwell(plan: Plan[TmemEmitter], A: Buffer, B: Buffer, C: Buffer, block: Expr) -> None:
    """One warp multiplies into an accumulator in TMEM, while the first warps store the other."""
    emitter, thread = plan.emitter, T.get_thread_binding()
    operands = Operands(plan, A, B, emptiers=1)
    tiles, sums = operands.pipeline, Pipeline("sums", ACCUMULATORS, fillers=1, emptiers=emitter.threads // WARP)
    acc = named("acc", emitter._alloc_tmem(ACCUMULATORS))
    if thread >= emitter.threads + WARPGROUP:
        for _ in T.serial(plan.turns(block)):
            sums.acquire()
            for k in T.serial(plan.k_tiles):
                tiles.wait()
                T.tcgen05_after_thread_sync()
                emitter._issue(*operands.tiles, acc, sums.stage, clear=k == 0)
                commit(tiles.empty)
                tiles.advance()
            commit(sums.full)
            sums.advance()
    elif thread >= emitter.threads:
        produce(operands, block)
    else:
        epilogue = plan.epilogue()
        for turn in T.serial(plan.turns(block)):
            sums.wait()
            T.tcgen05_after_thread_sync()
            emitter._store(epilogue, acc, sums.stage, output_tile(emitter, C, *plan.position(block, turn)))
            T.tcgen05_before_thread_sync()
            sums.advance()
            sums.release_previous()
        epilogue.drain()
    T.sync_threads()  # Then the first warp frees TMEM.
