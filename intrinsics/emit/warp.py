"""The emitter for instructions that one warp runs on its registers."""

from dataclasses import replace
from functools import partial
from math import gcd
from typing import Any

import tilelang.language as T

from ..isa import matrix_copies
from ..isa.rows import MatrixCopy
from ..layout.banks import VECTOR_BYTES
from ..layout.bits import BitLayout, ceil_div, power_of_two_in
from ..layout.moves import Moves, plan
from ..layout.preshuffle import contiguous_k, renumbered
from ..layout.swizzle import Swizzle, row_major_copy, solve
from . import instruction
from ._tilelang import Buffer, Expr, constant, macro_method
from .copies import load_fragment
from .emitter import PROMOTED_INSTRUCTIONS, Emitter, Factor
from .operand import Operand
from .view import View


class WarpEmitter(Emitter):
    """Loads both operands into registers a step at a time, and multiplies them there.

    `b_g2l_load` says that `ldmatrix_b` will read a preshuffled global tensor. A step then spans a
    whole block, and both operands take K in the order that makes each lane's part of it one load.
    A target without ldmatrix always takes K so, in steps of 16 bytes a lane if the tile is that deep.
    Sums that are promoted after each step get long steps too.
    """

    _unit = "warp"
    _reads_global = False

    def __init__(self, in_dtype: object, accum_dtype: object, *, b_g2l_load: bool = False, **options: Any) -> None:
        super().__init__(in_dtype, accum_dtype, **options)
        if b_g2l_load and self._b.order is None:
            raise ValueError("b_g2l_load needs b_preshuffle: only a preshuffled B suits loads straight to registers")
        self._wide = b_g2l_load or self._reads_global or "ldmatrix" not in self._target.features
        along_k = 1 << sum(col > 0 for _, col in self._atom(self._b).bases["reg"])
        filling = ceil_div(VECTOR_BYTES, along_k * self._b.dtype.itemsize)
        wanted = PROMOTED_INSTRUCTIONS if self._promotes else filling if self._wide else 1
        self._pack = max(self._pack, gcd(wanted, self.tile[2] // self._row.shape[2]))

    def alloc_acc(self) -> Buffer:
        instruction.declare(self._row)
        return super().alloc_acc()

    def alloc_a(self) -> Buffer:
        """Registers for one step of A."""
        return self._alloc(self._a)

    def alloc_b(self) -> Buffer:
        """Registers for one step of B."""
        return self._alloc(self._b)

    def ldmatrix_a(self, a: Buffer, tile: object, step: Expr) -> None:
        """Loads a step of a shared or global tile, by ldmatrix where that fits. Past a tensor's edges are zeros."""
        self._load(self._a, a, tile, step)

    def ldmatrix_b(self, b: Buffer, tile: object, step: Expr) -> None:
        """As `ldmatrix_a`, for B."""
        self._load(self._b, b, tile, step)

    def mma(self, a: Buffer, b: Buffer, acc: Buffer) -> None:
        """Adds the product of a step to the accumulator."""
        self._check_operand(self._a, a)
        self._check_operand(self._b, b)
        self._check_acc(acc)
        self._multiply(a, b, acc)

    def _alloc_sums(self) -> Buffer:
        """An accumulator that is not a fragment, so that any warp can have its own, for `_multiply`."""
        instruction.declare(self._row)
        return T.alloc_local((self._partition.registers,), self._row.accum.storage)

    def _alloc(self, operand: Operand) -> Buffer:
        return T.alloc_local((self._elements(operand),), operand.dtype.storage)

    def _atom(self, operand: Operand) -> BitLayout:
        atom = (self._row.a, self._row.b)[operand.axis ^ self._swaps]
        assert atom is not None
        return atom

    def _elements(self, operand: Operand) -> int:
        return self._partition.repeats[operand.axis] * self._pack * self._atom(operand).size("reg")

    def _register(self, operand: Operand, repeat: Expr, packed: Expr) -> Expr:
        """Where an instruction's operand starts: the packed instructions of a repeat lie together."""
        return (repeat * self._pack + packed) * self._atom(operand).size("reg")

    def _fragment(self, operand: Operand) -> BitLayout:
        """A step of as many repeats as a bit layout can hold, onto (M or N, K)."""
        fragment = self._atom(operand).tile(self._pack, along="col", by="reg")
        if self._wide:
            order = contiguous_k(self._atom(self._b).tile(self._pack, along="col", by="reg"), operand.dtype.itemsize)
            fragment = renumbered(fragment, order)
        return fragment.tile(power_of_two_in(self._partition.repeats[operand.axis]), along="row", by="reg")

    def _moves(self, operand: Operand, vector: int, shared: bool) -> Moves[MatrixCopy]:
        fragment = self._fragment(operand)
        instructions = matrix_copies(self._target, stores=False) if shared else ()
        return plan(fragment if operand.k_major else fragment.transpose(), operand.dtype.itemsize, vector, instructions)

    def _swizzle(self, operand: Operand, shape: tuple[int, int]) -> Swizzle:
        itemsize = operand.dtype.itemsize
        writer = row_major_copy(shape[1], itemsize, self._target.warp_size, writes=True)
        reader = self._moves(operand, VECTOR_BYTES // itemsize, shared=True).access(itemsize, writes=False)
        if operand.order:  # The swizzle is of one block. Further blocks count as lower rows.
            lanes = [(row + col // shape[1] * shape[0], col % shape[1]) for row, col in reader.lanes]
            reader = replace(reader, lanes=tuple(lanes))
        return solve(shape, itemsize, self._target.banks, (writer, reader))

    def _load(self, operand: Operand, registers: Buffer, tile: object, step: Expr) -> None:
        self._check_operand(operand, registers)
        if not 0 <= (constant(step) or 0) < self.k_steps:
            raise ValueError(f"the tile has {self.k_steps} steps, so there is no step {step}")
        self._load_step(operand, registers, operand.view(tile), step)

    @macro_method
    def _load_step(self, operand: Operand, registers: Buffer, tile: View, step: Expr) -> None:
        fragment, moves = self._fragment(operand), self._moves(operand, tile.vector, tile.is_shared)
        start = self._partition.unit_origin(T.get_thread_binding())[operand.axis]
        for part in T.unroll(self._elements(operand) // fragment.size("reg")):
            locate = partial(_locate, operand, start + part * fragment.shape[0], step * self._step)
            load_fragment(registers, part * fragment.size("reg"), tile, locate, moves)

    @macro_method
    def _multiply(self, a: Buffer, b: Buffer, acc: Buffer, factor: Factor | None = None) -> None:
        row, partition = self._row, self._partition
        for i in T.unroll(partition.repeats[0]):
            for j in T.unroll(partition.repeats[1]):
                if self._promotes or factor is not None:
                    short = T.alloc_local((row.c.size("reg"),), row.accum.storage)
                    T.clear(short)
                    for p in T.unroll(self._pack):
                        self._instruction(a, b, i, j, p, (short, 0))
                    for r in T.unroll(row.c.size("reg")):
                        held = partition.register(i, j) + r
                        at = partition.element(T.get_thread_binding(), held) if len(acc.shape) == 2 else held
                        acc[at] += short[r] if factor is None else short[r] * factor(held)
                else:
                    for p in T.unroll(self._pack):
                        self._instruction(a, b, i, j, p, (acc, partition.register(i, j)))

    def _instruction(self, a: Buffer, b: Buffer, i: Expr, j: Expr, p: Expr, into: instruction.Registers) -> Expr:
        operands = (a, self._register(self._a, i, p)), (b, self._register(self._b, j, p))
        return instruction.multiply(self._row, operands[self._swaps], operands[not self._swaps], into)

    def _check_operand(self, operand: Operand, registers: Buffer) -> None:
        what, maker = f"the registers of {operand.name}", f"alloc_{operand.name.lower()}"
        self._check_registers(registers, what, maker, (self._elements(operand),), operand.dtype.storage)


def _locate(operand: Operand, mn: Expr, k: Expr, row: Expr, col: Expr) -> tuple[Expr, ...]:
    down, along = (row, col) if operand.k_major else (col, row)
    return operand.index(mn + down, k + along)
