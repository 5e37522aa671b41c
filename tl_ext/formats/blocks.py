"""An fp32 scale for each block of 128 by 128."""

from math import gcd

import torch
from torch import Tensor

from ..intrinsics.emit import Expr
from ..intrinsics.layout import ceil_div
from .base import Parts, ScaleTile, Tile, WeightFormat
from .header import Header
from .interleave import half_of

BLOCK = 128


class BlockScales(WeightFormat):
    """A gated weight's blocks are interleaved as its rows are. So a pair is twice as high, and has two scales."""

    @property
    def height(self) -> int:
        """The stored rows of a block, or of a pair."""
        return BLOCK * self.halves

    def dequantize(self, parts: Parts, header: Header, rows: slice) -> Tensor:
        down, across = (torch.arange(size, device=parts.scales.device) // BLOCK for size in (header.n, header.k))
        return parts.values[rows].float() * parts.scales[down[rows]][:, across]

    def slice_unit(self, parts: Parts, header: Header, axis: int) -> int:
        return BLOCK

    def sliced(self, parts: Parts, header: Header, axis: int, run: slice) -> tuple[Parts, Header]:
        cut, header = super().sliced(parts, header, axis, run)
        return cut if axis else cut._replace(scales=parts.scales[run.start // BLOCK : -(-run.stop // BLOCK)]), header

    def interleaved(self, gate: Parts, up: Parts) -> Parts:
        return super().interleaved(gate, up)._replace(scales=torch.stack([gate.scales, up.scales], -1))

    def half(self, parts: Parts, n: int, which: int) -> Parts:
        rest = super().half(parts._replace(scales=parts.scales.flatten()), n, which)
        return rest._replace(scales=parts.scales[..., which])

    def scales_shape(self, n: Expr, k: Expr) -> tuple[Expr, ...]:
        return ceil_div(n, self.height), ceil_div(k, BLOCK), *[2] * bool(self.gated)

    def scale_tiles(self, tile: Tile) -> dict[str, ScaleTile]:
        _, n, k = tile
        return {"B": (self.scales_shape(n + self.height - gcd(n, self.height), k), self.height)}

    def scale_index(self, start: Expr, row: Expr, group: int) -> tuple[Expr, ...]:
        """In the scales of a tile that begins at the weight's row `start`, for one of the tile's rows."""
        block = (start % self.height + row) // self.height
        return (block, group, half_of(row, self.gated)) if self.gated else (block, group)
