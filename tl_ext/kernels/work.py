"""A launch's tensors, cut into the tasks that blocks take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import gcd
from typing import Any, Generic

import tilelang.language as T

from ..intrinsics.emit._tilelang import Buffer, Expr, held
from ..intrinsics.emit.epilogue import Finish
from ..intrinsics.emit.operand import Operand
from ..intrinsics.emit.view import View
from ..intrinsics.layout.banks import VECTOR_BYTES
from ..intrinsics.layout.bits import ceil_div
from ..intrinsics.layout.swizzle import CORE_ROWS
from .formats.product import Product, Scales
from .plan import E, Plan
from .problem import Shape
from .raster import Raster, divide
from .staging import Strip

PASS_CONFIGS = {
    "tl.disable_warp_specialized": True,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_shared_memory_reuse": True,
    "tl.disable_safe_memory_legalize": True,
}
"""The schedules place every barrier themselves, so TileLang must add none, and overlay no shared buffers."""


@dataclass(frozen=True, eq=False)
class Task:
    """`c` is the product of the first `depth` tiles of two strips."""

    a: Strip
    b: Strip
    c: View
    depth: Expr
    scales: Sequence[Scales]

    def scales_of(self, k: Expr, is_whole: bool = False) -> list[View]:
        return [replace(scales[k], is_whole=is_whole) for scales in self.scales]


@dataclass(frozen=True, eq=False)
class Work(Generic[E]):
    """`c` may have a leading axis: of batches or, in a split plan, of `splits` shares of K.

    An operand's leading axis counts batches too. One of extent 1 serves them all.
    """

    plan: Plan[E]
    shape: Shape
    a: Buffer
    b: Buffer
    c: Buffer
    splits: Expr = 1
    finish: Finish | None = None
    scales: Mapping[str, Buffer] = field(default_factory=dict)
    """Of "A" and "B"."""

    def product(self, task: Task) -> Product:
        return self.plan.product(self.plan.emitter, self.plan.problem.format, task.b.start, self.shape.n)

    @property
    def tasks(self) -> Expr:
        return self._raster.count * self.shape.batches * self.splits

    @property
    def grid(self) -> Expr:
        if isinstance(self.tasks, int):
            return self.plan.grid(self.shape, self.tasks)
        return T.min(self.tasks, self.plan.blocks) if self.plan.recipe.schedule == "persistent" else self.tasks

    def turns(self, block: Expr) -> Expr:
        """How many tasks a block takes."""
        return T.truncdiv(self.tasks - block + self.grid - 1, self.grid)

    def task(self, block: Expr, turn: Expr = 0) -> Task:
        plan, number, has_parts = self.plan, turn * self.grid + block, len(self.c.shape) > 2
        part, tile = divide(number, self._raster.count) if has_parts else (0, number)
        row, col = self._raster.position(tile)
        first, depth = 0, plan.tiles(self.shape)[2]
        if plan.recipe.is_split:
            share = held("share", T.truncdiv(depth + self.splits - 1, self.splits))
            first, depth = held("first", part * share), held("depth", T.min(share, depth - part * share))

        def strip(operand: Operand, tensor: Buffer, number: Expr, extent: Expr) -> Strip:
            batch = (T.min(part, tensor.shape[0] - 1),) if len(tensor.shape) > len(operand.shape) else ()
            start = _pulled_in(plan, operand, number, extent) if self.avoids_edges else number * operand.extent
            return Strip(operand, tensor, batch, start, first, operand.name == "B" and self.streams_weight)

        a, b = strip(plan.emitter._a, self.a, row, self.shape.m), strip(plan.emitter._b, self.b, col, self.shape.n)
        tops = {each.operand.name: each.start // plan.product.rows_per_scale(each.operand.name) for each in (a, b)}
        scales = [
            Scales(self.scales[name], tops[name], shape, first, plan.recipe.tile[2], plan.problem.group)
            for name, shape in plan.scale_tiles.items()
        ]
        return Task(a, b, View(self.c, (*[part] * has_parts, a.start, b.start), plan.recipe.tile[:2]), depth, scales)

    @property
    def streams_weight(self) -> bool:
        """Whether B should leave L2 to A. Larger tiles are for a large M, which comes back to B."""
        problem, (m, n, _) = self.plan.problem, self.plan.recipe.tile
        is_packed = problem.b_preshuffle and not isinstance(self.shape.m, int)
        return (
            is_packed
            and "pdl" in problem.target.features
            and self.plan.recipe.schedule != "tiled"
            and m * n <= 128 * 128
        )

    @property
    def avoids_edges(self) -> bool:
        """TMA takes several times as long to fill a row past an edge as to load one."""
        return self.plan.recipe.schedule == "persistent" and not isinstance(self.shape.m, int)

    @property
    def _raster(self) -> Raster:
        (rows, cols, _), problem = self.plan.tiles(self.shape), self.plan.problem
        if problem.resident_k:  # A block's tasks are a grid apart, so these orders keep it to one panel.
            return Raster(rows, cols, rows if problem.staging[0] == "resident" else 1)
        return Raster(rows, cols, self.plan.panel, problem.target.chiplets)


def _pulled_in(plan: Plan[Any], operand: Operand, number: Expr, extent: Expr) -> Expr:
    """Where a tile starts if the last one overlaps its neighbour. Both then store the same bits there."""
    if not operand.k_major:
        unit = max(CORE_ROWS, VECTOR_BYTES // operand.dtype.itemsize)
    elif operand.name == "A":
        unit = 1
    else:  # B's rows are the output's columns, which go in vectors. Scales go with runs of them.
        unit = gcd(operand.extent, max(CORE_ROWS, plan.product.rows_per_scale("B")))
    size = operand.extent // unit
    return held("start", T.max(0, T.min(number * size, ceil_div(extent, unit) - size))) * unit
