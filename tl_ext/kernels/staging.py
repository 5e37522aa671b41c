"""An operand's way from its global tensor to the emitter."""

from dataclasses import dataclass

import tilelang.language as T

from ..intrinsics.emit._tilelang import Buffer, Expr, named
from ..intrinsics.emit.emitter import Emitter
from ..intrinsics.emit.operand import Operand
from ..intrinsics.emit.view import View


@dataclass(frozen=True, eq=False)
class Strip:
    """One row of an operand's tiles in a global tensor, from tile number `first` on: `strip[k]`."""

    operand: Operand
    tensor: Buffer
    batch: tuple[Expr, ...]
    position: Expr
    first: Expr

    def __getitem__(self, k: Expr) -> View:
        corner = self.operand.corner(self.position, self.first + k)
        return View(self.tensor, (*self.batch, *corner), self.operand.shape)


@dataclass(frozen=True, eq=False)
class Ring:
    """Swizzled shared tiles of an operand: `ring[stage]`."""

    operand: Operand
    buffer: Buffer

    def __getitem__(self, stage: Expr) -> View:
        return View(self.buffer, (stage, *[0] * len(self.operand.shape)), self.operand.shape)


def alloc_ring(emitter: Emitter, operand: Operand, stages: int) -> Ring:
    buffer = named(f"{operand.name.lower()}_tiles", T.alloc_shared((stages, *operand.shape), operand.dtype.storage))
    T.annotate_layout({buffer: emitter._layout(operand, buffer)})
    return Ring(operand, buffer)
