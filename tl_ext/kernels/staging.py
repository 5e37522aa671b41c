"""An operand's way from its global tensor to the emitter."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ..intrinsics.emit._tilelang import Buffer, Expr, named
from ..intrinsics.emit.operand import Operand
from ..intrinsics.emit.view import View
from .plan import BESIDE_BARRIERS, Plan


@dataclass(frozen=True, eq=False)
class Strip:
    """An operand's tiles in a global tensor, at one `start` along M or N, from tile `first` of K on: `strip[k]`."""

    operand: Operand
    tensor: Buffer
    batch: tuple[Expr, ...]
    start: Expr
    first: Expr = 0
    is_read_once: bool = False

    def __getitem__(self, k: Expr) -> View:
        down, across, *inside = self.operand.index(self.start, (self.first + k) * self.operand.depth)
        return View(self.tensor, (*self.batch, down, across, *[0] * len(inside)), self.operand.shape, self.is_read_once)


@dataclass(frozen=True, eq=False)
class Ring:
    """Shared tiles, of an operand or of its scales: `ring[stage]`."""

    buffer: Buffer

    def __getitem__(self, stage: Expr) -> View:
        shape = tuple(map(int, self.buffer.shape[1:]))
        return View(self.buffer, (stage, *[0] * len(shape)), shape)


def alloc_ring(plan: Plan[Any], operand: Operand) -> Ring:
    """With the emitter's swizzle."""
    shape = plan.slots(operand), *operand.shape
    buffer = named(f"{operand.name.lower()}_tiles", T.alloc_shared(shape, operand.dtype.storage))
    T.annotate_layout({buffer: plan.emitter._layout(operand, buffer)})
    return Ring(buffer)


def alloc_scale_ring(plan: Plan[Any], operand: str) -> Ring:
    assert plan.problem.format is not None
    scope = "shared" if plan.stages * plan.scale_bytes(operand) <= BESIDE_BARRIERS else "shared.dyn"
    buffer = T.alloc_shared((plan.stages, *plan.scale_tiles[operand]), plan.problem.format.scale.storage, scope)
    return Ring(named(f"{operand.lower()}_scale_tiles", buffer))
