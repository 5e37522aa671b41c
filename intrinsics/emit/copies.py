"""Copies between memory and a warp's registers, and between tiles."""

from collections.abc import Callable, Sequence
from math import prod

import tilelang.language as T

from ..isa.rows import MatrixCopy
from ..layout.moves import Moves
from ._tilelang import Buffer, Expr, call, word
from .view import View

Locate = Callable[[Expr, Expr], Sequence[Expr]]
"""From the (row, col) of a fragment to an element of a view."""

_CP_ASYNC_MIN_BYTES = 4


@T.macro
def _load_vector(registers: Buffer, first: Expr, source: View, at: Sequence[Expr], width: int) -> None:
    """Loads zeros from past an edge."""
    if source.contains(at):
        for v in T.vectorized(width):
            registers[first + v] = source.buffer[source.index(at, v)]
    else:
        for v in T.vectorized(width):
            registers[first + v] = T.cast(0, registers.dtype)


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
            _load_vector(registers, first + reg, source, at, moves.width)
        else:
            loaded = T.alloc_local((moves.width,), registers.dtype)
            _load_vector(loaded, 0, source, at, moves.width)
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
            words = [word(registers, reg + i) for i in range(0, moves.elements, 4 // target.itemsize)]
            call("ptx_stmatrix", int(row.transposed), row.count, target.pointer(at, "w", moves.width), *words)
        elif target.contains(at):
            for v in T.vectorized(moves.width):
                target.buffer[target.index(at, v)] = registers[reg + moves.registers(element=v)[0]]


def _unravel(flat: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    return tuple(flat // prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


@T.macro
def copy_tile(source: View, target: View, threads: int) -> None:
    """Copies in the widest vectors that both tiles allow, with consecutive threads along the rows.

    Past the source's edges it reads zeros, and past the target's it writes nothing. Into shared
    memory it uses cp.async, which the caller must commit and wait for, unless the rows are so
    ragged that a vector is under 4 bytes.
    """
    width = min(source.vector, target.vector)
    vectors = prod(source.shape) // width
    asynchronous = target.is_shared and width * source.itemsize >= _CP_ASYNC_MIN_BYTES
    turns = -(-vectors // threads)
    for turn in T.unroll(turns) if turns <= 16 else T.serial(turns):
        vector = turn * threads + T.get_thread_binding() % threads
        at = _unravel(vector * width, source.shape)
        if vector < vectors:
            if asynchronous:
                T.ptx_cp_async(
                    target.pointer(at, "w", width), source.pointer(at, "r", width), width, source.contains(at)
                )
            elif target.contains(at):
                values = T.alloc_local((width,), source.dtype)
                _load_vector(values, 0, source, at, width)
                for v in T.vectorized(width):
                    target.buffer[target.index(at, v)] = values[v]
