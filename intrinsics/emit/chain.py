"""A whole tile of A in registers, and the moves that bring another product's accumulator there."""

from dataclasses import dataclass
from functools import cache, reduce
from operator import or_
from typing import TYPE_CHECKING

import tilelang.language as T

from ..layout.conversion import Conversion
from ..layout.partition import Partition
from ._tilelang import Buffer, Expr, held, itemsize, set_word, word

if TYPE_CHECKING:
    from .registers import RegisterEmitter


@dataclass(frozen=True, eq=False)
class RegisterTile:
    """What `as_operand` gives."""

    registers: Buffer
    """Each step's in turn."""
    emitter: "RegisterEmitter"
    """One that takes K in the same order."""


@T.macro
def narrow(acc: Buffer, partition: Partition, into: Buffer) -> None:
    """Converts a thread's sums, in pairs, to the dtype of an array."""
    pair = T.alloc_local((2,), acc.dtype)
    for first in T.unroll(0, partition.registers, 2):
        for i in T.unroll(2):
            pair[i] = acc[partition.element(T.get_thread_binding(), first + i) if len(acc.shape) == 2 else first + i]
        for i in T.vectorized(2):
            into[first + i] = T.cast(pair[i], into.dtype)


def rearrange(source: Buffer, target: Buffer, how: Conversion) -> None:
    """From one array of registers to another. A word that must change lanes takes one shuffle for each destination."""
    lanes, size = how.lanes.size("lane"), itemsize(source)
    lane, per_word = T.get_thread_binding() % lanes, 4 // size
    run, stays = how.run(per_word), how.keeps_lanes

    @cache
    def fetched(xor: int, first: int) -> Expr:
        own = word(source, first)
        return own if stays else held("moved", T.shfl_sync(own, how.lanes(lane=lane)[0] ^ xor, lanes))

    def bits(xor: int, register: int) -> Expr:
        whole = fetched(xor, register - register % per_word)
        return whole if run == per_word else whole >> register % per_word * size * 8 & (1 << run * size * 8) - 1

    def chosen(element: int) -> Expr:
        (_, usual), *others = ((key, bits(*place)) for key, place in how.sources[element].items())
        return reduce(lambda rest, other: T.Select(lane & how.choosers == other[0], other[1], rest), others, usual)

    for first in range(0, len(how.sources), per_word):
        parts = (chosen(first + i) << i * size * 8 if i else chosen(first) for i in range(0, per_word, run))
        set_word(target, first, reduce(or_, parts))
