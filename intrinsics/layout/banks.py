"""What an access to shared memory costs."""

from collections.abc import Sequence
from dataclasses import dataclass

from .bits import Point, rank

VECTOR_BYTES = 16
"""The widest load or store of one lane. Swizzles move pieces of this size whole."""


@dataclass(frozen=True)
class Access:
    """One instruction of a warp on a tile: each lane touches `size` bytes, at the (row, col) of its bits' bases."""

    lanes: tuple[Point, ...]
    size: int


@dataclass(frozen=True)
class Banks:
    """Shared memory serves one word of `width` bytes from each of `count` banks in a pass."""

    count: int
    width: int

    @property
    def line(self) -> int:
        """The bytes that one pass can move."""
        return self.count * self.width

    def served_together(self, access: Access) -> tuple[Point, ...]:
        """The bases of the lanes that share a pass: as many consecutive ones as fill a line."""
        lanes = self.line // max(access.size, self.width)
        return access.lanes[: lanes.bit_length() - 1]

    def passes(self, offsets: Sequence[int], size: int) -> int:
        """The passes that lanes served together need, given the byte offset of each of their bases. The best is 1."""
        unit = max(size, self.width)
        return 1 << rank([at // unit for at in offsets]) - rank([at % self.line // unit for at in offsets])
