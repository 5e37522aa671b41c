"""Adds up the outputs of each token's experts."""

from dataclasses import dataclass

import tilelang.language as T

from ..gemm.grouping import expert_id, is_local
from ..gemm.pdl import follow_predecessor
from ..intrinsics.emit import Buffer, Expr, View, divide, load_vector, store_vector
from ..intrinsics.isa import DType, Target
from ..intrinsics.layout import ceil_div
from ..runtime import Kernel
from ..runtime._tilelang.tracing import buffer_at

_THREADS, _AT_ONCE = 128, 8
"""The second counts the experts whose rows a thread asks for together."""
_NAN = 0x7FC00000


@dataclass(frozen=True)
class CombineKernel(Kernel):
    """In fp32, in the order of the token's ids. One that is no expert's, no -1 and not their count makes it NaN.

    The kernel before it must let it start only once the ids, the slots and the weights are written.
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
        """Y has a row for each pair of a token and an expert: in the slot that was found for it, if it `is_sorted`."""
        rows = {"Y": f"*{self.dtype.storage}", "Out": f"*{self.dtype.storage}", "Weights": f"*{self.weights.storage}"}
        sizes = "is_sorted", "id_words", "tokens", "top_k", "experts", "vectors"
        return rows | {"Ids": "*int32", "Slots": "*int32"} | dict.fromkeys(sizes, "int32")

    def body(self, **args: Expr) -> None:
        def matrix(name: str, rows: Expr) -> View:
            shape, strides = (rows, args["vectors"] * self.vector), (T.cast(args["vectors"], "int64") * self.vector, 1)
            return View(buffer_at(args[name], shape, strides), (0, 0), (1, self.vector))

        _combine(self, matrix("Y", args["tokens"] * args["top_k"]), matrix("Out", args["tokens"]), args)


@T.macro
def _combine(how: CombineKernel, y: View, out: View, args: dict[str, Expr]) -> None:
    across, size = ceil_div(args["vectors"], _THREADS), how.vector
    with T.Kernel(args["tokens"] * across, threads=_THREADS) as block:
        token, part = divide(block, across)
        col, sums = (part * _THREADS + T.get_thread_binding()) * size, T.alloc_local((size,), "float32")
        T.clear(sums)
        for turn in T.serial(ceil_div(args["top_k"], _AT_ONCE)):
            rows, weights = T.alloc_local((_AT_ONCE,), "int32"), T.alloc_local((_AT_ONCE,), "float32")
            values = T.alloc_local((_AT_ONCE * size,), y.dtype)
            for i in T.unroll(_AT_ONCE):
                _look_up(args, token, turn * _AT_ONCE + i, rows, weights, i)
            follow_predecessor(how.target)
            for i in T.unroll(_AT_ONCE):
                load_vector(values, i * size, y, (rows[i], col), size)
            for i in T.unroll(_AT_ONCE):
                if turn * _AT_ONCE + i < args["top_k"]:
                    for v in T.unroll(size):
                        sums[v] += weights[i] * T.cast(values[i * size + v], "float32")
        rounded = T.alloc_local((size,), out.dtype)
        for v in T.unroll(size):
            rounded[v] = T.cast(sums[v], out.dtype)
        if out.contains((token, col)):
            store_vector(rounded, 0, out, (token, col), size)


@T.macro
def _look_up(args: dict[str, Expr], token: Expr, choice: Expr, rows: Buffer, weights: Buffer, i: Expr) -> None:
    """A pair that adds nothing gets the row past the last, which reads as zeros."""
    pairs, pair, experts = args["tokens"] * args["top_k"], token * args["top_k"] + choice, args["experts"]
    rows[i] = pairs
    weights[i] = T.float32(0)
    if choice < args["top_k"]:
        expert, given = expert_id(args["Ids"], args["id_words"], pair), buffer_at(args["Weights"], (pairs,))
        if is_local(expert, experts):
            rows[i] = T.if_then_else(args["is_sorted"] != 0, buffer_at(args["Slots"], (pairs,))[pair], pair)
            weights[i] = T.cast(given[pair], "float32")
        elif expert != -1 and expert != experts:
            weights[i] = T.reinterpret(T.int32(_NAN), "float32")
