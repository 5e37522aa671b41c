"""A stage of the Monarch product: r small matmuls, one for each group of x's columns.

Between two stages, y is [tile of the batch, column, group, row of that tile]. So the first stage writes whole vectors
from one group, and the second reads each of its groups as one run. Its output has the groups along its rows, so
a block's warps take neighbouring groups there.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import tilelang.language as T

from ..compiler._tilelang import buffer_at, pointer
from ..intrinsics import WarpEmitter
from ..intrinsics.emit._tilelang import Buffer, Expr
from ..intrinsics.emit.copies import TileCopy
from ..intrinsics.emit.view import View
from ..intrinsics.isa.dtypes import FP32, DType
from ..intrinsics.isa.targets import Target
from ..intrinsics.layout.bits import ceil_div
from .feeds import Direct, Staged
from .launch import follow_predecessor, prefetch
from .plan import Plan, Recipe
from .planner import make_plan
from .problem import Problem
from .raster import divide
from .staging import Strip
from .work import PASS_CONFIGS

Role = Literal["alone", "first", "second"]

_FEW_ROWS, _SMALL_R = 64, 64
_LEAST_DEPTH = 32
_WHOLE_VECTORS = {"tl.enable_lower_ldgstg": True}
"""Left to itself, nvcc splits these kernels' stores into words."""


@dataclass(frozen=True)
class Stage:
    """One build, for every batch. A warp multiplies a tile, and a block's warps share out over `groups` groups."""

    target: Target
    dtype: DType
    r: int
    role: Role
    tile: tuple[int, int, int]
    warps: int
    groups: int

    @classmethod
    def of(cls, target: Target, dtype: DType, r: int, role: Role, batch: int) -> "Stage":
        is_second, is_tall = role == "second", batch > _FEW_ROWS
        m, n, k = (16, 32, 128) if r > _SMALL_R else (16, 16, 64)
        if is_tall:
            m, n, k = (64, 16 if is_second else 32, 64) if _is_staged(target, r) else (32, 32, 64)
        if r <= _LEAST_DEPTH or not _is_staged(target, r):  # An element that is loaded alone takes a whole register.
            k = _LEAST_DEPTH
        warps = 8 if is_second and is_tall else 4
        return cls(target, dtype, r, role, (m, n, k), warps, warps if is_second else 1)

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("Y",)

    @cached_property
    def plan(self) -> Plan[WarpEmitter]:
        is_second = self.role == "second"
        k_pack = 2 if _is_staged(self.target, self.r) and not is_second else 1  # Then x is copied in runs of 64 bytes.
        problem = Problem(
            self.target, self.dtype, self.dtype, FP32, a_transposed=is_second, b_transposed=False, k_pack=k_pack
        )
        return make_plan(problem, Recipe("decode", self.tile, (1, 1), self.warps))

    @property
    def width(self) -> int:
        """A block's columns."""
        return self.tile[1] * self.warps // self.groups

    def blocks(self, batch: Expr) -> Expr:
        return ceil_div(batch, self.tile[0]) * ceil_div(self.r, self.width) * ceil_div(self.r, self.groups)

    def between(self, batch: Expr) -> tuple[Expr, int, int, int]:
        """The shape of y between two stages."""
        return ceil_div(batch, self.tile[0]), self.r, self.r, self.tile[0]

    def in_order(self, group: Expr, row: Expr, col: Expr) -> tuple[Expr, Expr, Expr]:
        """That of y's last axes."""
        return {"alone": (group, row, col), "first": (col, group, row), "second": (row, col, group)}[self.role]

    def trace(self) -> T.PrimFunc:
        r, m, dtype, size = self.r, self.tile[0], self.dtype.storage, T.dynamic("size")

        def laid_out(address: Expr, batch: Expr, role: Role) -> Buffer:
            """As a stage in this role writes it."""
            if role == "first":
                return buffer_at(address, self.between(batch), (T.int64(r * r * m), T.int64(r * m), m, 1))
            if role == "second":
                return buffer_at(address, (batch, r, r), (T.int64(r * r), r, 1))
            return buffer_at(address, (r, batch, r), (T.int64(r), T.int64(r * r), 1))

        @T.prim_func
        def tl_matmul(
            Device: T.Tensor((size,), "uint8"), X: pointer(dtype), W: pointer(dtype), Y: pointer(dtype), batch: T.int32
        ) -> None:
            T.annotate_pass_configs(PASS_CONFIGS | _WHOLE_VECTORS)
            X = laid_out(X, batch, "first" if self.role == "second" else "alone")
            W = buffer_at(W, (r, r, r), (T.int64(r * r), r, 1))
            _multiply(self, X, W, laid_out(Y, batch, self.role), batch)

        return tl_matmul


def _is_staged(target: Target, r: int) -> bool:
    """Whether cp.async and ldmatrix can bring the operands to the lanes."""
    return "ldmatrix" in target.features and r % 2 == 0


class _Task:
    """A warp multiplies the strips `a` and `b`, for its `group` and from its `col` on in the block's tile `y`."""

    def __init__(self, stage: Stage, block: Expr, x: Buffer, w: Buffer, y: Buffer) -> None:
        (m, n, _), (a, b) = stage.tile, stage.plan.emitter._operands
        rest, col = divide(block, ceil_div(stage.r, stage.width))
        row, part = divide(rest, ceil_div(stage.r, stage.groups))
        first, left, warp = part * stage.groups, col * stage.width, T.get_thread_binding() // stage.target.warp_size
        self.group, self.col = warp % stage.groups, warp // stage.groups * n
        group = first + self.group
        self.a = Strip(a, x, (row, group), 0) if stage.role == "second" else Strip(a, x, (group,), row * m)
        self.b = Strip(b, w, (group,), left + self.col)
        corner = (
            (row, *stage.in_order(first, 0, left)) if stage.role == "first" else stage.in_order(first, row * m, left)
        )
        self.y = View(y, corner, stage.in_order(stage.groups, m, stage.width))


@T.macro
def _multiply(stage: Stage, x: Buffer, w: Buffer, y: Buffer, batch: Expr) -> None:
    """The first stage lets the second start only once all earlier kernels have ended. So that may read w at once."""
    plan, emitter, target, is_second = stage.plan, stage.plan.emitter, stage.target, stage.role == "second"
    feed, steps = Staged if _is_staged(target, stage.r) else Direct, list(range(emitter.k_steps))
    with T.Kernel(stage.blocks(batch), threads=stage.warps * target.warp_size) as block:
        task = _Task(stage, block, x, w, y)
        a, b = feed(plan, task.a), feed(plan, task.b)
        if is_second:
            b.fill(0)
        elif "pdl" in target.features:
            prefetch(task.b[0])
        follow_predecessor(target, holds_next=stage.role == "first")
        acc = emitter._alloc_sums()
        T.clear(acc)
        for k in T.serial(ceil_div(stage.r, stage.tile[2])):
            a.fill(k)
            if not is_second or k > 0:
                b.fill(k)
            b.land(k)  # And a, with it.
            for step in steps:
                emitter._multiply(a.load(k, step), b.load(k, step), acc)
        _store(stage, task, acc)


@T.macro
def _store(stage: Stage, task: _Task, acc: Buffer) -> None:
    """Each warp puts its sums at its group and column of a shared tile in y's order, and the block copies that out."""
    partition, shape, dtype = stage.plan.emitter._partition, task.y.shape, task.y.dtype
    down, across = (1, 0) if stage.role == "second" else (0, 8)  # Padding, so that rows start in different banks.
    sums = T.alloc_shared((shape[0], shape[1] + down, shape[2] + across), dtype)
    for register in T.unroll(partition.registers):
        row, col = partition.element(T.get_thread_binding(), register)
        sums[stage.in_order(task.group, row, task.col + col)] = T.cast(acc[register], dtype)
    T.sync_threads()
    TileCopy(View(sums, (0, 0, 0), shape), task.y, stage.warps * partition.lanes).run()
