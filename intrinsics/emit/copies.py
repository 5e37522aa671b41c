"""Copies between memory and a warp's registers, and between tiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod

import tilelang.language as T

from ..isa.rows import MatrixCopy
from ..layout.banks import VECTOR_BYTES
from ..layout.bits import ceil_div
from ..layout.moves import Moves
from ._tilelang import Buffer, Expr, call, macro_method, named, python_range, set_word, unravel, word
from .amd import buffer_load
from .iterator import TileIterator, vector_at
from .view import View

Locate = Callable[[Expr, Expr], Sequence[Expr]]
"""From the (row, col) of a fragment to an element of a view."""

MOST_UNROLLED = 16
"""Turns of a tile's copy. Only an unrolled one can keep its vectors in registers."""
LOAD_ONCE = "TL_DEVICE void load_once(void* to, const void* from) { *(uint4*)to = __ldcs((const uint4*)from); }"
"""The source that a kernel must import to load from a view that is read once."""


@T.macro
def load_vector(registers: Buffer, first: Expr, source: View, at: Sequence[Expr], width: int) -> None:
    """Loads zeros from past an edge."""
    if source.is_buffered and width * source.itemsize == VECTOR_BYTES:
        buffer_load(registers, first, source, at, width)
    elif source.is_buffered:  # clang would pack all of an array that a call has seen into one vector.
        loaded = T.alloc_local((width,), registers.dtype)
        buffer_load(loaded, 0, source, at, width)
        for v in T.vectorized(width):
            registers[first + v] = loaded[v]
    elif source.contains(at):
        if source.is_read_once and width * source.itemsize == VECTOR_BYTES:
            T.call_extern(
                "handle", "load_once", T.access_ptr(registers[first], "w", extent=width), source.pointer(at, "r", width)
            )
        else:
            for v in T.vectorized(width):
                registers[first + v] = source.buffer[source.index(at, v)]
    elif width * source.itemsize >= 4:  # TileLang's HIP cannot spell an 8-bit zero, so these are integers' bits.
        for i in T.unroll(width * source.itemsize // 4):
            set_word(registers, first + i * (4 // source.itemsize), T.uint32(0))
    else:
        for v in T.unroll(width):
            registers[first + v] = T.reinterpret(T.cast(0, f"uint{8 * source.itemsize}"), registers.dtype)


@T.macro
def load_fragment(registers: Buffer, first: Expr, source: View, locate: Locate, moves: Moves[MatrixCopy]) -> None:
    """Fills `registers`, from `first` on."""
    lane = T.get_thread_binding()
    for move in T.unroll(moves.count):
        at = locate(*moves.address(lane=lane, move=move))
        (reg,) = moves.registers(move=move)
        if moves.instruction is not None:
            T.ptx_ldmatrix(
                T.bool(moves.instruction.transposed),
                moves.instruction.count,
                source.pointer(at, "r", moves.width),
                T.access_ptr(registers[first + reg], "w", extent=moves.elements),
            )
        elif moves.run == moves.width:
            load_vector(registers, first + reg, source, at, moves.width)
        else:
            loaded = T.alloc_local((moves.width,), registers.dtype)
            load_vector(loaded, 0, source, at, moves.width)
            for i in T.unroll(moves.width // moves.run):
                (place,) = moves.registers(element=i * moves.run)
                for v in T.vectorized(moves.run):
                    registers[first + reg + place + v] = loaded[i * moves.run + v]


@T.macro
def store_fragment(registers: Buffer, target: View, locate: Locate, moves: Moves[MatrixCopy]) -> None:
    lane = T.get_thread_binding()
    for move in T.unroll(moves.count):
        at = locate(*moves.address(lane=lane, move=move))
        (reg,) = moves.registers(move=move)
        if moves.instruction is not None:
            row = moves.instruction
            words = [word(registers, reg + i) for i in python_range(0, moves.elements, 4 // target.itemsize)]
            call("ptx_stmatrix", int(row.transposed), row.count, target.pointer(at, "w", moves.width), *words)
        elif target.contains(at):
            for v in T.vectorized(moves.width):
                target.buffer[target.index(at, v)] = registers[reg + moves.registers(element=v)[0]]


@T.macro
def store_vector(registers: Buffer, first: Expr, target: View, at: Sequence[Expr], width: int) -> None:
    for v in T.vectorized(width):
        target.buffer[target.index(at, v)] = registers[first + v]


@dataclass(frozen=True, eq=False)
class TileCopy:
    """Copies in the widest vectors that both tiles allow, with consecutive threads along the rows.

    Past the source's edges it reads zeros, and past the target's it writes nothing.
    """

    source: View
    target: View
    threads: int
    offsets: Buffer | None = None
    """The `gathered_offsets` of a copy of the same rows, so that it need not look them up again."""
    iterator: TileIterator | None = None
    """If given, it says where the source is now."""
    part: tuple[int, int] = 0, 1
    """It makes only this one of so many shares of its turns."""

    @cached_property
    def width(self) -> int:
        return min(self.source.vector, self.target.vector)

    @property
    def in_words(self) -> bool:
        """Neither cp.async nor a register takes less."""
        return self.width * self.source.itemsize >= 4

    @property
    def turns(self) -> int:
        return int(ceil_div(prod(self.source.shape), self.width * self.threads))

    @property
    def is_branchless(self) -> bool:
        """Then threads that are left over repeat the others' vectors. A branch would cut AMD's mainloop in two."""
        return self.turns == 1 and (self.source.is_buffered or self.source.clamped == len(self.source.shape))

    def gathered_offsets(self) -> Buffer | None:
        """If the source has a `gather`: for each of a thread's turns, the vectors before its row, in 32 bits."""
        if self.source.gather is None or self.source.is_buffered or self.turns > MOST_UNROLLED:
            return None
        offsets, stride = named("offsets", T.alloc_local((self.turns,), "uint32")), self.source.strides[0] // self.width

        def hold(turn: Expr, at: Sequence[Expr]) -> None:
            T.buffer_store(offsets, T.cast(self.source.index(at)[0], "uint32") * T.cast(stride, "uint32"), [turn])

        self._each_vector(hold)
        return offsets

    def run(self, *, unrolled: bool = True) -> None:
        self._each_vector(self._copy_vector, unrolled)

    def start(self, *, unrolled: bool = True) -> None:
        """By cp.async, which the caller must commit and wait for."""
        self._each_vector(self._start_vector, unrolled)

    def load(self, registers: Buffer) -> None:
        """The first half of a copy through `turns * width` registers of each thread, into a shared tile."""
        width = self.width
        self._each_vector(lambda turn, at: load_vector(registers, turn * width, *self._source(turn, at), width))

    def store(self, registers: Buffer) -> None:
        """The second half."""
        self._each_vector(partial(self._store_held_vector, registers))

    def _source(self, turn: Expr, at: Sequence[Expr]) -> tuple[View, Sequence[Expr]]:
        """A view and a place to read. An offset takes its column in 32 bits too, or nvcc would hold it in 64."""
        if self.offsets is None:
            return self.iterator.source(turn) if self.iterator else (self.source, at)
        source, (_, col) = self.source, self.source.index(at)
        vector = T.cast(self.offsets[turn] + T.cast(col * source.strides[1] // self.width, "uint32"), "int64")
        return vector_at(source, self.width, vector, source.contains(at))

    @macro_method
    def _each_vector(self, move: Callable[[Expr, Sequence[Expr]], object], unrolled: bool = True) -> None:
        loop = T.unroll if self.turns <= MOST_UNROLLED else T.serial
        start, end = self.share
        if start < end:
            for turn in loop(start, end) if unrolled else T.unroll(start, end, unroll_factor=1):
                first = (turn * self.threads + T.get_thread_binding() % self.threads) * self.width
                if self.is_branchless or first < prod(self.source.shape):
                    move(turn, unravel(first, self.source.shape))

    @property
    def share(self) -> tuple[int, int]:
        """The first turn of its `part`, and that of the next."""
        number, parts = self.part
        return ceil_div(number * self.turns, parts), ceil_div((number + 1) * self.turns, parts)

    def _start_vector(self, turn: Expr, at: Sequence[Expr]) -> Expr:
        source, place = self._source(turn, at)
        pointers = self.target.pointer(at, "w", self.width), source.pointer(place, "r", self.width)
        return T.ptx_cp_async(*pointers, self.width, source.contains(place))

    @macro_method
    def _copy_vector(self, turn: Expr, at: Sequence[Expr]) -> None:
        if self.source.is_shared:  # In one statement. TileLang gives each an `if`, and nvcc would then store words.
            if self.target.contains(at):
                for v in T.vectorized(self.width):
                    self.target.buffer[self.target.index(at, v)] = self.source.buffer[self.source.index(at, v)]
        elif self.target.contains(at):
            values = T.alloc_local((self.width,), self.source.dtype)
            load_vector(values, 0, *self._source(turn, at), self.width)
            store_vector(values, 0, self.target, at, self.width)

    @macro_method
    def _store_held_vector(self, registers: Buffer, turn: Expr, at: Sequence[Expr]) -> None:
        # First a word at a time: clang keeps an array on the stack if only copies of whole vectors touch it.
        values, count = T.alloc_local((self.width,), self.source.dtype), 4 // self.source.itemsize
        for i in T.unroll(self.width // count):
            set_word(values, i * count, word(registers, turn * self.width + i * count))
        store_vector(values, 0, self.target, at, self.width)
