"""How a warp's accumulators reach other lanes and registers, as the operand of a further product."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_

from .bits import BitLayout, powers

Place = tuple[int, int]
"""A thread or a lane, and one of its registers."""


@dataclass(frozen=True)
class Conversion:
    """Where each lane finds each of the elements that it wants."""

    lanes: BitLayout
    """The lane's own part in its sources' lanes."""
    choosers: int
    """The bits of a lane that change its sources' registers."""
    sources: tuple[dict[int, Place], ...]
    """For each element, and each value of those bits: what to XOR onto that part, and the register."""

    @property
    def keeps_lanes(self) -> bool:
        own = tuple((bit,) for bit in powers(self.lanes.size("lane")))
        return self.lanes.bases["lane"] == own and not any(xor for each in self.sources for xor, _ in each.values())

    def run(self, most: int) -> int:
        """How many neighbouring elements, up to `most`, always come from aligned neighbours in one lane."""

        def holds(length: int) -> bool:
            return all(
                register % length == i % length and self.sources[i - i % length][key] == (xor, register - i % length)
                for i, each in enumerate(self.sources)
                for key, (xor, register) in each.items()
            )

        return max(filter(holds, powers(2 * most)))


def convert(source: Callable[[int, int], Place], threads: int, lanes: int, count: int) -> Conversion | None:
    """Given who holds each of a thread's `count` elements. None if some are another warp's, or warps differ."""
    first = [source(0, i) for i in range(count)]
    for warp in range(0, threads, lanes):
        if [source(warp, i) for i in range(count)] != [(warp + lane % lanes, held) for lane, held in first]:
            return None
    steps = {bit: source(bit, 0) for bit in powers(lanes)}
    if any(thread >= lanes for thread, _ in steps.values()):
        return None
    own = BitLayout.of(("lane",), lane=[(thread ^ first[0][0],) for thread, _ in steps.values()])
    choosers = reduce(or_, (bit for bit, (_, held) in steps.items() if held != first[0][1]), 0)
    keys = [lane for lane in range(lanes) if lane & choosers == lane]
    return Conversion(
        own, choosers, tuple({key: (first[i][0], source(key, i)[1]) for key in keys} for i in range(count))
    )
