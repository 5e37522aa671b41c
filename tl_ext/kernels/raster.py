"""The order in which blocks take the output's tiles."""

from dataclasses import dataclass

import tilelang.language as T

from ..intrinsics.emit._tilelang import Expr


@dataclass(frozen=True)
class Raster:
    """Panels of `panel` rows of tiles, each walked column by column. The last panel may be lower."""

    rows: int
    cols: int
    panel: int

    @property
    def count(self) -> int:
        return self.rows * self.cols

    def position(self, tile: Expr) -> tuple[Expr, Expr]:
        """The row and column of tile number `tile`."""
        panel = min(self.panel, self.rows)
        top, within = tile // (panel * self.cols) * panel, tile % (panel * self.cols)
        row, col = top + within % panel, within // panel
        if last := self.rows % panel:
            is_whole = top + panel <= self.rows
            return T.Select(is_whole, row, top + within % last), T.Select(is_whole, col, within // last)
        return row, col
