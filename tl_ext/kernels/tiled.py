"""A block for each tile of the output: cp.async fills rings of shared tiles, and every warp multiplies."""

import tilelang.language as T

from ..intrinsics import WarpEmitter
from ..intrinsics.emit._tilelang import Buffer, Expr, named
from ..intrinsics.emit.copies import copy_tile
from ..intrinsics.emit.operand import Operand
from .plan import Plan
from .staging import Tiles, alloc_ring, output_tile


class _Streamed:
    """An operand that passes through a ring in shared memory."""

    def __init__(self, plan: Plan[WarpEmitter], operand: Operand, tensor: Buffer, position: Expr) -> None:
        self.plan, self.operand, self.position = plan, operand, position
        self.tiles, self.ring = Tiles(operand, tensor), alloc_ring(plan.emitter, operand, plan.stages)
        self.registers = named(operand.name.lower(), plan.emitter._alloc(operand))

    def fetch(self, k: Expr) -> None:
        copy_tile(self.tiles[self.position, k], self.ring[k % self.plan.stages], self.plan.emitter.threads)

    def load(self, k: Expr, step: int) -> Buffer:
        self.plan.emitter._load(self.operand, self.registers, self.ring[k % self.plan.stages], step)
        return self.registers

    def refill(self, k: Expr, step: int) -> None:
        pass


class _Direct:
    """An operand that goes straight to registers. Each step has its own, refilled a whole tile before their use."""

    def __init__(self, plan: Plan[WarpEmitter], operand: Operand, tensor: Buffer, position: Expr) -> None:
        self.emitter, self.operand, self.position, self.tiles = plan.emitter, operand, position, Tiles(operand, tensor)
        steps = range(plan.emitter.k_steps)
        self.registers = [named(operand.name.lower(), plan.emitter._alloc(operand)) for _ in steps]
        for step in steps:
            self.refill(0, step)

    def fetch(self, k: Expr) -> None:
        pass

    def load(self, k: Expr, step: int) -> Buffer:
        return self.registers[step]

    def refill(self, k: Expr, step: int) -> None:
        self.emitter._load(self.operand, self.registers[step], self.tiles[self.position, k], step)


def tiled(plan: Plan[WarpEmitter]) -> T.PrimFunc:
    problem, emitter, ahead = plan.problem, plan.emitter, plan.stages - 1
    steps = list(range(emitter.k_steps))

    @T.macro
    def fetch(a: _Streamed, b: _Streamed, k: Expr) -> None:
        if k < plan.k_tiles:
            a.fetch(k)
            b.fetch(k)
        T.ptx_commit_group()

    @T.prim_func
    def tl_matmul(
        A: T.Tensor(problem.a_shape, problem.dtype.storage),
        B: T.Tensor(problem.b_shape, problem.dtype.storage),
        C: T.Tensor(problem.c_shape, problem.out.storage),
    ) -> None:
        T.annotate_pass_configs(plan.pass_configs)
        with T.Kernel(plan.raster.count, threads=emitter.threads) as block:
            row, col = plan.raster.position(block)
            a = _Streamed(plan, emitter._a, A, row)
            b = (_Direct if problem.b_g2l_load else _Streamed)(plan, emitter._b, B, col)
            acc = emitter.alloc_acc()
            T.clear(acc)
            for k in T.serial(ahead):
                fetch(a, b, k)
            for k in T.serial(plan.k_tiles):
                T.ptx_wait_group(ahead - 1)
                T.sync_threads()  # Tile k has landed, and every warp has left the stage before it.
                fetch(a, b, k + ahead)
                for step in steps:
                    emitter.mma(a.load(k, step), b.load(k, step), acc)
                    b.refill(k + 1, step)
            emitter.stmatrix(acc, output_tile(emitter, C, row, col))

    return tl_matmul
