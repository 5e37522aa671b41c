"""What happens to an accumulator before its store."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import tilelang.language as T

from ..intrinsics.emit import Buffer, Position, branches, macro_method
from ..runtime._tilelang.tracing import buffer_at
from .args import GemmArgs


@dataclass(frozen=True, eq=False)
class EpilogueOp(ABC):
    """Where K is split, it runs once the partials are added. Equal ones share a kernel."""

    takes_integers = False

    @abstractmethod
    def apply(self, values: Buffer, position: Position, args: GemmArgs) -> None:
        """Changes a thread's fp32 or int32 values. `position(i)` is one's row and column, which may pass C's."""


Ops = tuple[EpilogueOp, ...]


@dataclass(frozen=True, eq=False)
class FusedOps:
    """The `ops`, and then the one of the `choices` that `args.activation` counts to."""

    ops: Ops
    choices: Ops
    args: GemmArgs

    @macro_method
    def __call__(self, values: Buffer, position: Position) -> None:
        for op in self.ops:
            op.apply(values, position, self.args)
        for number, op in enumerate(self.choices, 1):
            if self.args.activation == number if op.takes_integers or "float" in str(values.dtype) else False:
                op.apply(values, position, self.args)

    def branches(self) -> Iterator["FusedOps"]:
        """One with no choices and one with them. Jumping over their code for each piece would wait for its fetch."""
        for count in branches(self.args.activation, sorted({0, len(self.choices)})):
            yield replace(self, choices=self.choices[:count])


@dataclass(frozen=True, eq=False)
class Scale(EpilogueOp):
    """By the format's scales that hold for all of K, [M, 1] of "A" and [N] of "B", and by its mainloop's gain."""

    scales: Mapping[str, Buffer]
    gain: int

    @macro_method
    def apply(self, values: Buffer, position: Position, args: GemmArgs) -> None:
        # Always true. Without a branch, compilers load the scales of every piece at once, and spill.
        if args.activation >= 0 if bool(self.scales) else False:
            for i in T.unroll(values.shape[0]):
                values[i] *= self.scales["B"][T.min(position(i)[1], args.n - 1)]
                if "A" in self.scales:
                    values[i] *= self.scales["A"][T.min(position(i)[0], args.m - 1), 0]
        if self.gain != 1:
            for i in T.unroll(values.shape[0]):
                values[i] *= self.gain


@dataclass(frozen=True)
class Bias(EpilogueOp):
    """Of the output's dtype, or of 32 bits."""

    @macro_method
    def apply(self, values: Buffer, position: Position, args: GemmArgs) -> None:
        for number, bias in [(1, buffer_at(args.Bias, [args.n])), (2, buffer_at(args.WideBias, [args.n]))]:
            if args.bias == number:
                for i in T.unroll(values.shape[0]):
                    values[i] += T.cast(bias[T.min(position(i)[1], args.n - 1)], values.dtype)
