"""A whole tile of A in registers, and the moves that bring another product's accumulator there."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, reduce
from operator import or_
from typing import TYPE_CHECKING, Self

import tilelang.language as T

from ..layout.conversion import Conversion, Place, convert
from ..layout.partition import Partition
from ._tilelang import Buffer, Expr, each, held, itemsize, named, remembered, set_word, word
from .emitter import Emitter
from .operand import Operand
from .view import View

if TYPE_CHECKING:
    from .registers import RegisterEmitter


@dataclass(frozen=True, eq=False)
class RegisterTile:
    """What `as_operand` gives. The registers hold each step in turn, with K in the order of this `emitter`."""

    emitter: "RegisterEmitter"
    registers: Buffer

    @classmethod
    def loaded(cls, emitter: "RegisterEmitter", operand: Operand, source: View) -> Self:
        tile = cls._alloc(emitter)
        for step in each(T.unroll(emitter.k_steps)):
            emitter._load_step(operand, tile.registers, source, step, step * emitter.elements(operand))
        return tile

    @classmethod
    def of_accumulator(cls, emitter: "RegisterEmitter", acc: Buffer) -> Self:
        maker = _maker_of(acc, emitter)
        partition = maker.partition
        tile = cls._alloc(emitter._in_order_of(partition))
        if how := tile._conversion(lambda thread, at: partition.owner(*at)):
            narrowed = named("narrowed", T.alloc_local((partition.registers,), tile.registers.dtype))
            _narrow(acc, partition, narrowed)
            _rearrange(narrowed, tile.registers, how)
            return tile
        operand = replace(emitter.a, k_major=True)
        shared = named("exchange", T.alloc_shared(operand.shape, tile.registers.dtype))
        T.annotate_layout({shared: emitter.swizzle(operand, shared)})
        emitter.sync()
        maker.stmatrix(acc, shared)
        emitter.sync()
        return cls.loaded(emitter, operand, operand.view(shared))

    def reordered(self, emitter: "RegisterEmitter") -> Self:
        """For the same emitter, with another order of K."""
        if emitter is self.emitter:
            return self
        tile, lanes = self._alloc(emitter), emitter.target.warp_size

        @cache
        def owners(first: int) -> dict[tuple[int, int], Place]:
            return {self._element(t, i): (t, i) for t in range(first, first + lanes) for i in range(self._count)}

        how = tile._conversion(lambda thread, at: owners(thread - thread % lanes)[at])
        assert how is not None
        _rearrange(self.registers, tile.registers, how)
        return tile

    @classmethod
    def _alloc(cls, emitter: "RegisterEmitter") -> Self:
        count = emitter.k_steps * emitter.elements(emitter.a)
        return cls(emitter, named("operand", T.alloc_local((count,), emitter.a.dtype.storage)))

    @property
    def _count(self) -> int:
        return int(self.registers.shape[0])

    def _element(self, thread: int, register: int) -> tuple[int, int]:
        """The (row, k) that is in it."""
        emitter, partition = self.emitter, self.emitter.partition
        step, rest = divmod(register, emitter.elements(emitter.a))
        repeat, within = divmod(rest, emitter._register(emitter.a, 1, 0))
        top, _ = partition.warp_origin(thread, partition.register(repeat, 0))
        row, k = emitter.fragment(emitter.a)(lane=thread, reg=within)
        return top + row, step * emitter.step_depth + k

    def _conversion(self, owner: Callable[[int, tuple[int, int]], Place]) -> Conversion | None:
        """Given where a thread finds each (row, k)."""
        threads, lanes = self.emitter.threads, self.emitter.target.warp_size
        return convert(lambda thread, i: owner(thread, self._element(thread, i)), threads, lanes, self._count)


def _maker_of(acc: Buffer, user: Emitter) -> Emitter:
    maker: Emitter | None = remembered("accumulators").get(acc)
    if maker is None:
        raise TypeError(f"as_operand takes an emitter's accumulator in registers, or a tile in memory, not {acc.name}")
    if maker.partition.shape != (wanted := (user.tile[0], user.tile[2])) or maker.threads != user.threads:
        raise ValueError(
            f"A is {wanted} in {user.threads} threads, and the accumulator is {maker.partition.shape} "
            f"in {maker.threads}; its M must be this tile's M, and its N this tile's K"
        )
    return maker


@T.macro
def _narrow(acc: Buffer, partition: Partition, into: Buffer) -> None:
    """Converts a thread's sums, in pairs, to the dtype of an array."""
    pair = T.alloc_local((2,), acc.dtype)
    for first in T.unroll(0, partition.registers, 2):
        for i in T.unroll(2):
            pair[i] = acc[partition.element(T.get_thread_binding(), first + i) if len(acc.shape) == 2 else first + i]
        for i in T.vectorized(2):
            into[first + i] = T.cast(pair[i], into.dtype)


def _rearrange(source: Buffer, target: Buffer, how: Conversion) -> None:
    """From one array of registers to another. A word takes one shuffle for each pattern of lanes that asks for it."""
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
