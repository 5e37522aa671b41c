"""What happens to an accumulator before its store."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import tilelang.language as T

from ..formats.interleave import half_of, row_in_half
from ..intrinsics.emit import Buffer, Emitter, Expr, Position, branches, held, import_header, macro_method, named
from ..intrinsics.isa import Target
from ..runtime._tilelang.tracing import buffer_at
from .args import GemmArgs


@dataclass(frozen=True, eq=False)
class EpilogueOp(ABC):
    """Where K is split, it runs once the partials are added. Equal ones share a kernel."""

    takes_integers = False
    gates = False
    """Whether it is usual as a gated weight's activation, and gets a branch of its own there."""

    @abstractmethod
    def apply(self, values: Buffer, position: Position, args: GemmArgs) -> None:
        """Changes a thread's fp32 or int32 values. `position(i)` is one's row and column, which may pass C's."""

    def factor(self, up: Expr) -> Expr:
        """What a gate is multiplied by, once this has been applied to it."""
        return up


Ops = tuple[EpilogueOp, ...]


@dataclass(frozen=True, eq=False)
class FusedOps:
    """The `ops`, and then the one of the `choices` that `args.activation` counts to."""

    ops: Ops
    choices: Ops
    args: GemmArgs
    target: Target

    @macro_method
    def __call__(self, values: Buffer, position: Position) -> None:
        for op in self.ops:
            op.apply(values, position, self.args)
        self._activate(values, position)

    @macro_method
    def _activate(self, values: Buffer, position: Position) -> None:
        if len(self.choices) > 0:
            import_header(self.target)
        for number, op in enumerate(self.choices, 1):
            if self.args.activation == number if op.takes_integers or "float" in str(values.dtype) else False:
                op.apply(values, position, self.args)

    def of(self, expert: Expr) -> "FusedOps":
        return replace(self, args=self.args._replace(expert=expert))

    def branches(self) -> Iterator["FusedOps"]:
        """One with no choices and one with them. Jumping over their code for each piece would wait for its fetch."""
        for count in branches(self.args.activation, sorted({0, len(self.choices)})):
            yield replace(self, choices=self.choices[:count])

    def with_plain_branch(self) -> Iterator["FusedOps"]:
        """Those, and one with no bias either. It is the last, which nvcc puts right behind the mainloop."""
        is_needed = len(self._unbiased) < len(self.ops)
        for is_fused in branches(-(self.args.activation | self.args.bias), [-1, 0] if is_needed else [-1]):
            yield from self.branches() if is_fused else [replace(self, ops=self._unbiased, choices=())]

    @property
    def _unbiased(self) -> Ops:
        return tuple(op for op in self.ops if not isinstance(op, Bias))


@dataclass(frozen=True, eq=False)
class GatedOps(FusedOps):
    """For the gate's values and then up's, with the outputs' positions. It leaves `choice(gate) * up` in the gate's."""

    activation: EpilogueOp | None = None
    """The choice, in a branch that knows it."""

    @macro_method
    def __call__(self, values: Buffer, position: Position) -> None:
        count = int(values.shape[0]) // 2
        for op in self.ops:
            op.apply(values, partial(self._in_weight, position, count), self.args)
        gates = T.alloc_local((count,), values.dtype)
        for i in T.unroll(count):
            gates[i] = values[i]
        self._activate(gates, position)
        if self.activation is not None:
            self.activation.apply(gates, position, self.args)
        for i in T.unroll(count):
            values[i] = gates[i] * self._factor(values[count + i])

    def _factor(self, up: Expr) -> Expr:
        """An activation that changes up has kernels of its own."""
        known = self.choices[0] if len(self.choices) == 1 else self.activation
        return known.factor(up) if known else up

    def branches(self) -> Iterator[FusedOps]:
        """One for each choice that models gate with, which needs no bias, and one for all else."""
        args, usual = self.args, [(number, op) for number, op in enumerate(self.choices, 1) if op.gates]
        case = len(usual)
        for index, (number, _) in enumerate(usual):
            case = T.Select(T.And(args.activation == number, args.bias == 0), index, case)
        for index in branches(case, range(len(usual) + 1)):
            if index < len(usual):
                yield replace(self, ops=self._unbiased, choices=(), activation=usual[index][1])
            else:
                yield self

    with_plain_branch = branches

    def _in_weight(self, position: Position, count: int, i: Expr) -> tuple[Expr, Expr]:
        row, col = position(i % count)
        return row, col + i // count * self.args.outputs


class RowScales:
    """The weight's, if any, for a thread's accumulators. They arrive during the mainloop, so nothing waits for them."""

    def __init__(self, emitter: Emitter, scales: Buffer | None, expert: Expr, start: Expr, gated: int) -> None:
        self.partition, self.held = emitter.partition, None
        if scales is not None:
            width = self.partition.unit_shape[1]  # nvcc drops those that the thread does not hold.
            self.held = named("row_scales", T.alloc_local((width,), "float32"))
            # Through a shuffle, or the lane's part would keep a register from one tile to the next.
            thread = held("thread", T.shfl_xor(T.get_thread_binding(), 0))
            n, left = scales.shape[1], start + self.partition.element(thread, 0)[1]
            for col in sorted({self.partition.element(0, r)[1] for r in range(self.partition.registers)}):
                row = left + col
                if gated:
                    row = row_in_half(row, gated) + half_of(col, gated) * (n >> 1)
                T.buffer_store(self.held, scales[expert, T.min(row, n - 1)], [col])

    @macro_method
    def apply(self, acc: Buffer) -> None:
        if self.held is not None:
            for r in T.unroll(self.partition.registers):
                at = self.partition.element(T.get_thread_binding(), r) if len(acc.shape) == 2 else r
                acc[at] *= self.held[self.partition.element(0, r)[1]]


@dataclass(frozen=True, eq=False)
class Scale(EpilogueOp):
    """By the format's scales that hold for all of K, a row's of A and [experts, N] of B, and by its mainloop's gain."""

    of_a: Callable[[Expr], Expr] | None
    of_b: Buffer | None
    gain: float

    @macro_method
    def apply(self, values: Buffer, position: Position, args: GemmArgs) -> None:
        of_b: Buffer = self.of_b
        # Always true. Without a branch, compilers load the scales of every piece at once, and spill.
        if args.activation >= 0 if self.of_b is not None else False:
            for i in T.unroll(values.shape[0]):
                values[i] *= of_b[args.expert, T.min(position(i)[1], args.n - 1)]
                if self.of_a is not None:
                    values[i] *= self.of_a(position(i)[0])
        if self.gain != 1:
            for i in T.unroll(values.shape[0]):
                values[i] *= self.gain


@dataclass(frozen=True)
class Bias(EpilogueOp):
    """Of the output's dtype, or of 32 bits. Each expert has its own."""

    @macro_method
    def apply(self, values: Buffer, position: Position, args: GemmArgs) -> None:
        shape = args.b_batches, args.n
        for number, bias in [(1, buffer_at(args.Bias, shape)), (2, buffer_at(args.WideBias, shape))]:
            if args.bias == number:
                for i in T.unroll(values.shape[0]):
                    values[i] += T.cast(bias[args.expert, T.min(position(i)[1], args.n - 1)], values.dtype)
