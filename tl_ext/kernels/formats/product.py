"""Where a format plugs into the schedules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...intrinsics.emit._tilelang import Buffer, Expr
from ...intrinsics.emit.view import View


@dataclass(frozen=True, eq=False)
class Scales:
    """Those of a strip, in a tensor whose first axes run along M or N, and K: `scales[k]` goes with tile `k`."""

    tensor: Buffer
    top: Expr
    shape: tuple[int, ...]
    first: Expr
    depth: int
    """The columns of a tile."""
    group: int

    def __getitem__(self, k: Expr) -> View:
        tile, groups = self.first + k, self.shape[1]
        across = tile * groups if self.depth >= self.group else tile // (self.group // self.depth)
        return View(self.tensor, (self.top, across, *[0] * (len(self.shape) - 2)), self.shape)


class Product:
    """Multiplies for one task of a kernel. This one takes the weight as it is."""

    gain = 1
    """What its sums must be multiplied by."""

    def __init__(self, emitter: Any, format: Any, start: Expr, n: Expr) -> None:
        """`start` is the task's first row of the weight's `n`."""
        self.emitter, self.format, self.start = emitter, format, start

    @staticmethod
    def scale_tiles(format: Any, tile: tuple[int, int, int]) -> dict[str, tuple[int, ...]]:
        """The shapes of the scales that a tile needs: of "A", of "B", or of both."""
        return {}

    @staticmethod
    def rows_per_scale(operand: str) -> int:
        """The rows of an operand for each index on its scales' first axis."""
        return 1

    def load_scales(self, tiles: Sequence[View]) -> None:
        """For a warp: brings those of a tile of K to registers, before its steps."""

    def step(self, a: Buffer, b: Buffer, acc: Buffer, step: int) -> None:
        """For a warp."""
        self.emitter._multiply(a, b, acc)

    def mma(self, a: View, b: View, scales: Sequence[View], acc: Buffer, clear: Expr) -> None:
        """For a warpgroup, as its emitter's."""
        self.emitter.mma(a, b, acc, clear=clear)

    def wait(self, acc: Buffer, pending: int = 0) -> None:
        self.emitter.wait(acc, pending)
