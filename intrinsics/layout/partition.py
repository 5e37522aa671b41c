"""Which thread holds which element of a block's accumulator."""

from dataclasses import dataclass
from functools import cached_property

from .bits import BitLayout, Index, lane_map


@dataclass(frozen=True)
class Partition:
    """A grid of `units` (warps or warpgroups), each with its own grid of `repeats` of an instruction's C map.

    Neither grid need be a power of two, so they stay outside the bit layout. Units are numbered
    down the columns, and a unit's registers hold its repeats row by row or, if its warps lie side by
    side, column by column.
    """

    atom: BitLayout
    units: tuple[int, int]
    repeats: tuple[int, int]

    @property
    def lanes(self) -> int:
        return self.atom.size("lane")

    @property
    def unit_threads(self) -> int:
        return self.lanes * self.atom.size("warp")

    @property
    def threads(self) -> int:
        return self.unit_threads * self.units[0] * self.units[1]

    @property
    def registers(self) -> int:
        """The elements of one thread."""
        return self.repeats[0] * self.repeats[1] * self.atom.size("reg")

    @property
    def unit_shape(self) -> tuple[int, int]:
        return self.atom.shape[0] * self.repeats[0], self.atom.shape[1] * self.repeats[1]

    @property
    def shape(self) -> tuple[int, int]:
        return self.unit_shape[0] * self.units[0], self.unit_shape[1] * self.units[1]

    @cached_property
    def warp_atom(self) -> BitLayout:
        """One warp's part of the instruction's map."""
        return lane_map(lane=self.atom.bases["lane"], reg=self.atom.bases["reg"])

    @cached_property
    def runs_down(self) -> bool:
        return self.warp_atom.shape[1] < self.atom.shape[1]

    @property
    def row_group(self) -> int:
        """The rows that one repeat gives a warp."""
        return self.warp_atom.shape[0]

    def register(self, down: Index, across: Index) -> Index:
        """The first register of a repeat."""
        repeat = across * self.repeats[0] + down if self.runs_down else down * self.repeats[1] + across
        return repeat * self.atom.size("reg")

    def unit_origin(self, thread: Index) -> tuple[Index, Index]:
        unit = thread // self.unit_threads
        return unit % self.units[0] * self.unit_shape[0], unit // self.units[0] % self.units[1] * self.unit_shape[1]

    def warp_origin(self, thread: Index, register: Index) -> tuple[Index, Index]:
        """Where the thread's warp starts, in the repeat that holds the register."""
        top, left = self.unit_origin(thread)
        repeat = register // self.atom.size("reg")
        row, col = self.atom(warp=thread // self.lanes)
        (height, width), (tall, wide) = self.atom.shape, self.repeats
        down, across = (repeat % tall, repeat // tall) if self.runs_down else (repeat // wide, repeat % wide)
        return top + down * height + row, left + across * width + col

    def element(self, thread: Index, register: Index) -> tuple[Index, Index]:
        """The (row, col) in a thread's register."""
        top, left = self.warp_origin(thread, register)
        row, col = self.atom(lane=thread, reg=register)
        return top + row, left + col

    def owner(self, row: Index, col: Index) -> tuple[Index, Index]:
        """The (thread, register) that holds an element."""
        inverse = self.atom.invert()
        inside = dict(zip(inverse.outputs, inverse(row=row, col=col), strict=True))
        (height, width), (unit_height, unit_width) = self.atom.shape, self.unit_shape
        unit = col // unit_width * self.units[0] + row // unit_height
        thread = unit * self.unit_threads + inside.get("warp", 0) * self.lanes + inside["lane"]
        return thread, self.register(row % unit_height // height, col % unit_width // width) + inside["reg"]
