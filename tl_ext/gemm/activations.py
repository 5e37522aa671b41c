"""The epilogues that `linear` knows by name."""

from abc import abstractmethod
from functools import reduce
from math import e, log2, pi, sqrt

import tilelang.language as T
import torch
from torch import Tensor
from torch.nn import functional

from ..intrinsics.emit import Buffer, Expr, Position, exp2, held, macro_method, reciprocal
from .args import GemmArgs
from .epilogue import EpilogueOp

# Formula 7.1.26 of Abramowitz and Stegun gives erfc within 1.5e-7, with no branch and no device library.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592
_TANH_SLOPE, _TANH_CUBE = 2 * sqrt(2 / pi), 0.044715
_OAI_SLOPE, _OAI_LIMIT = 1.702, 7.0
_LOG2_E = log2(e)


class Activation(EpilogueOp):
    """An op that `linear` takes by name. Most give just a `function` of each value."""

    needs_gate = False

    def function(self, x: Expr) -> Expr:
        raise NotImplementedError

    def reference_factor(self, up: Tensor) -> tuple[Tensor, Tensor | int]:
        """Its `factor` in torch, and the derivative of that."""
        return up, 1

    @abstractmethod
    def reference(self, x: Tensor) -> Tensor:
        """The same in torch, for a product with nothing to multiply."""

    @abstractmethod
    def derivative(self, x: Tensor) -> Tensor: ...

    @macro_method
    def apply(self, values: Buffer, position: Position, args: GemmArgs) -> None:
        for i in T.unroll(values.shape[0]):
            values[i] = self.function(values[i])


class Relu(Activation):
    takes_integers = True

    def function(self, x: Expr) -> Expr:
        return T.Select(x < 0, T.cast(0, x.dtype), x)  # Unlike max, it keeps a NaN.

    def reference(self, x: Tensor) -> Tensor:
        return x.relu()

    def derivative(self, x: Tensor) -> Tensor:
        return x > 0


class Gelu(Activation):
    def function(self, x: Expr) -> Expr:
        t = held("t", reciprocal(1 + _ERFC_SCALE / sqrt(2) * T.abs(x)))
        series = reduce(lambda total, term: (total + term / 2) * t, _ERFC_TERMS, 0.0)
        tail = held("tail", series * exp2(-_LOG2_E / 2 * x * x))
        return x * T.Select(x < 0, tail, 1 - tail)

    def reference(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def derivative(self, x: Tensor) -> Tensor:
        return torch.special.ndtr(x) + x * torch.exp(-x * x / 2) / sqrt(2 * pi)  # type: ignore[no-any-return]


class Silu(Activation):
    gates = True

    def function(self, x: Expr) -> Expr:
        return x * reciprocal(1 + exp2(-_LOG2_E * x))

    def reference(self, x: Tensor) -> Tensor:
        return functional.silu(x)

    def derivative(self, x: Tensor) -> Tensor:
        return x.sigmoid() * (1 + x * (-x).sigmoid())


class GeluTanh(Activation):
    """1 + tanh(y) is twice the sigmoid of 2y."""

    gates = True

    def function(self, x: Expr) -> Expr:
        slope = -_LOG2_E * _TANH_SLOPE
        return x * reciprocal(1 + exp2(x * (slope * _TANH_CUBE * x * x + slope)))

    def reference(self, x: Tensor) -> Tensor:
        return functional.gelu(x, approximate="tanh")

    def derivative(self, x: Tensor) -> Tensor:
        near = x.clamp(-20, 20)  # Its square must be finite, to be multiplied by 0.
        inner, square = _TANH_SLOPE * near, _TANH_CUBE * near * near
        return (y := inner * (1 + square)).sigmoid() * (1 + inner * (1 + 3 * square) * (-y).sigmoid())


class SwigluOai(Activation):
    """gpt-oss's. Its clamps keep a NaN, as min and max would not."""

    needs_gate = True

    def function(self, x: Expr) -> Expr:
        gate = held("gate", T.Select(x > _OAI_LIMIT, _OAI_LIMIT, x))
        return gate * reciprocal(1 + exp2(-_LOG2_E * _OAI_SLOPE * gate))

    def factor(self, up: Expr) -> Expr:
        return T.Select(up > _OAI_LIMIT, _OAI_LIMIT, T.Select(up < -_OAI_LIMIT, -_OAI_LIMIT, up)) + 1

    def reference(self, x: Tensor) -> Tensor:
        return functional.silu(_OAI_SLOPE * x.clamp(max=_OAI_LIMIT)) / _OAI_SLOPE

    def derivative(self, x: Tensor) -> Tensor:
        return Silu().derivative(_OAI_SLOPE * x.clamp(max=_OAI_LIMIT)) * (x <= _OAI_LIMIT)

    def reference_factor(self, up: Tensor) -> tuple[Tensor, Tensor | int]:
        return up.clamp(-_OAI_LIMIT, _OAI_LIMIT) + 1, up.abs() <= _OAI_LIMIT


ACTIVATIONS: dict[str, Activation] = {"relu": Relu(), "gelu": Gelu(), "silu": Silu(), "gelu_tanh": GeluTanh()}
_IN_EVERY_KERNEL = tuple(ACTIVATIONS.values())
ACTIVATIONS["swiglu_oai"] = SwigluOai()


def activation_named(name: object) -> Activation | None:
    if name is not None and not (isinstance(name, str) and name in ACTIVATIONS):
        raise ValueError(f"activation must be None or one of {', '.join(ACTIVATIONS)}, not {name!r}")
    return None if name is None else ACTIVATIONS[name]


def compiled_with(activation: Activation | None) -> tuple[Activation, ...]:
    """Those of the kernel that applies it. Any other gets kernels of its own."""
    return _IN_EVERY_KERNEL if activation is None or activation in _IN_EVERY_KERNEL else (activation,)
