"""The emitter for instructions that one warp runs on its registers."""

from dataclasses import replace
from math import gcd
from typing import Any, final

import tilelang.language as T

from ..isa import INT32
from ..layout.banks import VECTOR_BYTES
from ..layout.bits import BitLayout, ceil_div, power_of_two_in
from ..layout.preshuffle import contiguous_k, renumbered
from ..layout.swizzle import Swizzle, row_major_copy, solve
from . import instruction
from ._tilelang import Buffer, Expr, is_local, macro_method
from .emitter import PROMOTED_INSTRUCTIONS, Scale
from .operand import Operand
from .registers import RegisterEmitter


@final
class WarpEmitter(RegisterEmitter):
    """Loads both operands into registers a step at a time, and multiplies them there.

    `a_g2l_load` and `b_g2l_load` say that an operand comes from a global tensor, which for B must be preshuffled.
    Both operands then take K in the order that makes each lane's part of a step one load.
    A target without ldmatrix always takes K so, in steps of 16 bytes a lane if the tile is that deep.
    Sums that are promoted after each step get long steps too.
    """

    unit = "warp"

    def __init__(
        self, in_dtype: object, accum_dtype: object, *, a_g2l_load: bool = False, b_g2l_load: bool = False, **rest: Any
    ) -> None:
        super().__init__(in_dtype, accum_dtype, **rest)
        if b_g2l_load and self.b.order is None:
            raise ValueError("b_g2l_load needs b_preshuffle: only a preshuffled B suits loads straight to registers")
        self._wide = a_g2l_load or b_g2l_load or "ldmatrix" not in self.target.features
        along_k = 1 << sum(col > 0 for _, col in self._atom(self.b).bases["reg"])
        filling = ceil_div(VECTOR_BYTES, along_k * self.b.dtype.itemsize)
        wanted = PROMOTED_INSTRUCTIONS if self.promotes else filling if self._wide else 1
        self._pack = max(self._pack, gcd(wanted, self.tile[2] // self.instruction.shape[2]))

    def alloc_acc(self, *, local: bool = False) -> Buffer:
        """A `local` one is a plain array. Each `threads` of a block's threads may then multiply into their own."""
        instruction.declare(self.instruction)
        if local:
            return T.alloc_local((self.partition.registers,), self.instruction.accum.storage)
        return super().alloc_acc()

    def mma(self, a: Buffer, b: Buffer, acc: Buffer, *, scale: Scale | None = None) -> None:
        """Adds the product of a step to the accumulator, times `scale(register)` if that is given."""
        self._check_operand(self.a, a)
        self._check_operand(self.b, b)
        self._check_acc(acc, any_threads=is_local(acc))
        if scale is not None and self.instruction.accum is INT32:
            raise ValueError("scale needs a float accumulator; scale int32 sums in stmatrix's epilogue")
        self._multiply(a, b, acc, scale)

    def fragment(self, operand: Operand) -> BitLayout:
        """It holds as many repeats as a bit layout can."""
        fragment = super().fragment(operand)
        if self._wide:
            fragment = renumbered(fragment, contiguous_k(super().fragment(self.b), operand.dtype.itemsize))
        return fragment.tile(power_of_two_in(self.partition.repeats[operand.axis]), along="row", by="reg")

    def swizzle_pattern(self, operand: Operand, shape: tuple[int, int]) -> Swizzle:
        itemsize = operand.dtype.itemsize
        writer = row_major_copy(shape[1], itemsize, self.target.warp_size, writes=True)
        reader = self.moves(operand, VECTOR_BYTES // itemsize, shared=True).access(itemsize, writes=False)
        if operand.order:  # The swizzle is of one block. Further blocks count as lower rows.
            lanes = [(row + col // shape[1] * shape[0], col % shape[1]) for row, col in reader.lanes]
            reader = replace(reader, lanes=tuple(lanes))
        return solve(shape, itemsize, self.target.banks, (writer, reader))

    def _atom(self, operand: Operand) -> BitLayout:
        atom = (self.instruction.a, self.instruction.b)[operand.axis ^ self.swaps]
        assert atom is not None
        return atom

    @macro_method
    def _multiply(self, a: Buffer, b: Buffer, acc: Buffer, scale: Scale | None = None) -> None:
        row, partition = self.instruction, self.partition
        for i in T.unroll(partition.repeats[0]):
            for j in T.unroll(partition.repeats[1]):
                if self.promotes or scale is not None:
                    short = T.alloc_local((row.c.size("reg"),), row.accum.storage)
                    T.clear(short)
                    for p in T.unroll(self._pack):
                        self._issue(a, b, i, j, p, (short, 0))
                    for r in T.unroll(row.c.size("reg")):
                        held = partition.register(i, j) + r
                        at = partition.element(T.get_thread_binding(), held) if len(acc.shape) == 2 else held
                        acc[at] += short[r] if scale is None else short[r] * scale(held)
                else:
                    for p in T.unroll(self._pack):
                        self._issue(a, b, i, j, p, (acc, partition.register(i, j)))

    def _issue(self, a: Buffer, b: Buffer, i: Expr, j: Expr, p: Expr, into: instruction.Registers) -> Expr:
        operands = (a, self._register(self.a, i, p)), (b, self._register(self.b, j, p))
        return instruction.multiply(self.instruction, operands[self.swaps], operands[not self.swaps], into)
