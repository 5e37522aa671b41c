"""The values that a lowered kernel's indices take, in every thread and at a sample of its loops' turns."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, TypeAlias

import numpy as np

from ..runtime._tilelang.ir import Node, intrinsic, tir

Values: TypeAlias = Any
"""A number, or an array that broadcasts to [sample, thread]."""

_SAMPLES = 16
_BINARY: dict[str, Callable[..., Values]] = {
    **{name: getattr(operator, name.lower()) for name in ("Add", "Sub", "Mul", "EQ", "NE", "LT", "LE", "GT", "GE")},
    **dict.fromkeys(("Div", "FloorDiv"), np.floor_divide),
    **{"Mod": np.fmod, "FloorMod": np.mod, "Min": np.minimum, "Max": np.maximum},
    **{"And": np.logical_and, "Or": np.logical_or},
}
_INTRINSICS: dict[str | None, Callable[..., Values]] = {
    **{name: getattr(np, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")},
    **{"shift_left": np.left_shift, "shift_right": np.right_shift, "if_then_else": np.where},
}


@dataclass(frozen=True, eq=False)
class Samples:
    """At one place in a kernel. Every run picks the same turns, among them each loop's first and last."""

    threads: Mapping[str, int]
    """The block's extents, for "x", "y" and "z"."""
    known: Mapping[Node, Values] = field(default_factory=dict)
    active: Values = True
    turns: float = 1
    """How often a thread gets here, if every condition holds."""
    depth: int = 0

    def spread(self, values: Values) -> Values:
        return np.broadcast_to(values, (_SAMPLES, prod(self.threads.values())))

    def value(self, node: Node, unknown: int | None = None) -> Values:
        """Of a vector, the first lane's. `unknown` stands for each loaded value or argument; None gives None."""
        if isinstance(node, tir.IntImm):
            return node.value
        if isinstance(node, tir.Var):
            return self.known.get(node, unknown)
        if isinstance(node, tir.Cast | tir.Broadcast | tir.Ramp):
            return self.value(node.base if isinstance(node, tir.Ramp) else node.value, unknown)
        if function := _BINARY.get(type(node).__name__):
            operands = [node.a, node.b]
        elif function := _INTRINSICS.get(intrinsic(node)):
            operands = node.args
        elif isinstance(node, tir.Select):
            function, operands = np.where, [node.condition, node.true_value, node.false_value]
        else:
            return unknown
        values = [self.value(operand, unknown) for operand in operands]
        with np.errstate(all="ignore"):
            return None if any(value is None for value in values) else function(*values)

    def given(self, variable: Node, values: Values) -> "Samples":
        return self if values is None else replace(self, known={**self.known, variable: values})

    def where(self, condition: Node, holds: bool = True) -> "Samples":
        """All threads take a branch that depends on data."""
        value = self.value(condition)
        return self if value is None else replace(self, active=self.active & (np.not_equal(value, 0) == holds))

    def in_loop(self, variable: Node, start: Values, extent: Values) -> "Samples":
        extent = np.maximum(extent, 1)
        shares = np.random.default_rng(self.depth).random((_SAMPLES, 1))
        shares[0], shares[-1] = 0, 1
        turn = np.minimum(shares * extent, extent - 1).astype(np.int64)
        return replace(self.given(variable, start + turn), turns=self.turns * np.mean(extent), depth=self.depth + 1)

    def in_thread(self, variable: Node, axis: str) -> "Samples":
        inner = prod(extent for name, extent in self.threads.items() if name < axis)
        return self.given(variable, np.arange(prod(self.threads.values())) // inner % self.threads[axis])
