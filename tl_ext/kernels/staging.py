"""An operand's way from its global tensor to the emitter."""

from dataclasses import dataclass

import tilelang.language as T

from ..intrinsics.emit._tilelang import Buffer, Expr, named
from ..intrinsics.emit.emitter import Emitter
from ..intrinsics.emit.operand import Operand
from ..intrinsics.emit.view import View


@dataclass(frozen=True, eq=False)
class Tiles:
    """A global tensor, cut into an operand's tiles: `tiles[mn, k]`."""

    operand: Operand
    tensor: Buffer

    def __getitem__(self, position: tuple[Expr, Expr]) -> View:
        return View(self.tensor, self.operand.corner(*position), self.operand.shape)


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


def output_tile(emitter: Emitter, tensor: Buffer, row: Expr, col: Expr) -> View:
    m, n, _ = emitter.tile
    return View(tensor, (row * m, col * n), (m, n))
