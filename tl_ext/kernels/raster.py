"""The order in which blocks take the output's tiles."""

from dataclasses import dataclass

import tilelang.language as T

from ..intrinsics.emit._tilelang import Expr, held


def divide(number: Expr, by: Expr) -> tuple[Expr, Expr]:
    """`divmod` of values that are not negative. TileLang cannot prove that of run-time ones, and would test signs."""
    if isinstance(by, int):
        return number // by, number % by
    return held("quotient", T.truncdiv(number, by)), held("rest", T.truncmod(number, by))


@dataclass(frozen=True, eq=False)
class Raster:
    """Panels of `panel` rows of tiles, each walked column by column. The last panel may be lower."""

    rows: Expr
    cols: Expr
    panel: int
    chiplets: int = 1
    """They take blocks in turn. Each gets one stretch of the walk, so that its L2 serves neighbouring tiles."""

    @property
    def count(self) -> Expr:
        return self.rows * self.cols

    def position(self, tile: Expr) -> tuple[Expr, Expr]:
        """The row and column of block number `tile`."""
        if self.chiplets > 1:
            (stretch, longer), (turn, chiplet) = divide(self.count, self.chiplets), divide(tile, self.chiplets)
            tile = chiplet * stretch + T.min(chiplet, longer) + turn
        number, within = divide(tile, self.panel * self.cols)
        top = number * self.panel
        are_alike = isinstance(self.rows, int) and (self.rows < self.panel or self.rows % self.panel == 0)
        height = min(self.panel, self.rows) if are_alike else T.min(self.panel, self.rows - top)
        col, row = divide(within, height)
        return (top + row, col) if isinstance(self.rows, int) else (held("row", top + row), col)
