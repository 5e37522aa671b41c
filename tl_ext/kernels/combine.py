"""Adds up the outputs of each token's experts."""

from dataclasses import dataclass
from itertools import product

import tilelang.language as T

from ..gemm.pdl import acquire_early, follow_predecessor
from ..intrinsics.emit import Expr, View, branches, divide, held, load_vector, python_range, store_vector
from ..intrinsics.isa import DType, Target
from ..intrinsics.layout import ceil_div
from ..runtime import Kernel
from ..runtime._tilelang.tracing import buffer_at
from .routing import ELSEWHERE, STRAY

_THREADS, _IN_FLIGHT = 128, 8
"""The second counts the vectors that a thread asks for together."""
_NAN = 0x7FC00000


@dataclass(frozen=True)
class CombineKernel(Kernel):
    """In fp32, in the order of the token's ids. A stray one makes it NaN.

    The kernel before it must let it start only once the slots and the weights are written.
    """

    target: Target
    dtype: DType
    weights: DType
    vector: int
    """The elements that a thread takes. Rows hold a multiple of them."""

    outputs = ("Out",)

    @property
    def name(self) -> str:
        return f"combine_{self.dtype.spelling}"

    @property
    def signature(self) -> dict[str, str]:
        """Y has a row for each pair of a token and an expert, in its slot."""
        rows = {"Y": f"*{self.dtype.storage}", "Out": f"*{self.dtype.storage}", "Weights": f"*{self.weights.storage}"}
        return rows | {"Slots": "*int32", "tokens": "int32", "top_k": "int32", "vectors": "int32"}

    def body(self, **args: Expr) -> None:
        def matrix(name: str, rows: Expr) -> View:
            shape, strides = (rows, args["vectors"] * self.vector), (T.cast(args["vectors"], "int64") * self.vector, 1)
            return View(buffer_at(args[name], shape, strides), (0, 0), (1, self.vector))

        _combine(self, matrix("Y", args["tokens"] * args["top_k"]), matrix("Out", args["tokens"]), args)


@T.macro
def _combine(how: CombineKernel, y: View, out: View, args: dict[str, Expr]) -> None:
    """With few experts for a token, a thread takes more columns, and so has as many loads in flight."""
    top_k, columns = (
        args["top_k"],
        T.Select(args["top_k"] <= 2, _IN_FLIGHT // 2, T.Select(args["top_k"] <= 4, _IN_FLIGHT // 4, 1)),
    )
    across = T.truncdiv(args["vectors"] - 1, _THREADS * columns) + 1
    with T.Kernel(args["tokens"] * across, threads=_THREADS) as block:
        token, part = divide(block, across)
        acquire_early(how.target)
        for at_once in branches(top_k, (2, 4, _IN_FLIGHT)):
            _add_up(how, y, out, args, token, part, at_once)


@T.macro
def _add_up(
    how: CombineKernel, y: View, out: View, args: dict[str, Expr], token: Expr, part: Expr, at_once: int
) -> None:
    size, columns = how.vector, _IN_FLIGHT // at_once
    cols = [((part * columns + j) * _THREADS + T.get_thread_binding()) * size for j in python_range(columns)]
    sums, rounded = T.alloc_local((columns * size,), "float32"), T.alloc_local((size,), out.dtype)
    T.clear(sums)
    for turn in T.unroll(ceil_div(args["top_k"], at_once) if columns == 1 else 1, unroll_factor=1):
        rows, weights = T.alloc_local((at_once,), "int32"), T.alloc_local((at_once,), "float32")
        values = T.alloc_local((_IN_FLIGHT * size,), y.dtype)
        row, weight = _look_up(args, token, turn * at_once + T.get_thread_binding() % at_once)
        for i in T.unroll(at_once):
            rows[i] = T.shfl_sync(row, i, at_once)
            weights[i] = T.shfl_sync(weight, i, at_once)
        follow_predecessor(how.target)
        for i, j in product(python_range(at_once), python_range(columns)):
            load_vector(values, (i * columns + j) * size, y, (rows[i], cols[j]), size)
        for i in T.unroll(at_once):
            for v in T.unroll(columns * size):
                sums[v] += weights[i] * T.cast(values[i * columns * size + v], "float32")
    for j in python_range(columns):
        for v in T.unroll(size):
            rounded[v] = T.cast(sums[j * size + v], out.dtype)
        if out.contains((token, cols[j])):
            store_vector(rounded, 0, out, (token, cols[j]), size)


def _look_up(args: dict[str, Expr], token: Expr, choice: Expr) -> tuple[Expr, Expr]:
    """Its row of Y, and its weight. One that adds nothing gets the row past the last, which reads as zeros."""
    pairs, top_k = args["tokens"] * args["top_k"], args["top_k"]
    pair = token * top_k + T.min(choice, top_k - 1)
    slot = held("slot", T.Select(choice < top_k, buffer_at(args["Slots"], (pairs,))[pair], ELSEWHERE))
    weight = held("given", T.cast(buffer_at(args["Weights"], (pairs,))[pair], "float32"))
    other = T.reinterpret(T.Select(slot == STRAY, _NAN, 0), "float32")
    return held("row", T.Select(slot >= 0, slot, pairs)), held("weight", T.Select(slot >= 0, weight, other))
