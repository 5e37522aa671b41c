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
    chiplets: int = 1
    """They take blocks in turn. Each gets one stretch of the walk, so that its L2 serves neighbouring tiles."""

    @property
    def count(self) -> int:
        return self.rows * self.cols

    def position(self, tile: Expr) -> tuple[Expr, Expr]:
        """The row and column of block number `tile`."""
        if self.chiplets > 1:
            stretch, longer = divmod(self.count, self.chiplets)
            tile = tile % self.chiplets * stretch + T.min(tile % self.chiplets, longer) + tile // self.chiplets
        panel = min(self.panel, self.rows)
        top, within = tile // (panel * self.cols) * panel, tile % (panel * self.cols)
        row, col = top + within % panel, within // panel
        if last := self.rows % panel:
            is_whole = top + panel <= self.rows
            return T.Select(is_whole, row, top + within % last), T.Select(is_whole, col, within // last)
        return row, col
