"""The kernels that prepare an activation for a quantised weight: they quantise it, or put its columns in order."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, replace

import tilelang.language as T

from ..formats.rounding import LARGEST, SMALLEST_MAGNITUDE
from ..gemm.pdl import follow_predecessor, outlast_predecessor
from ..intrinsics.emit import Buffer, Expr, View, divide, held, load_vector, store_vector
from ..intrinsics.isa import E4M3FNUZ, INT8, DType, Target
from ..intrinsics.layout import ceil_div, powers
from ..runtime import Kernel
from ..runtime._tilelang.tracing import buffer_at

_THREADS, _VECTOR = 256, 8
"""A thread takes a vector of the 16-bit activation at a time."""
_RUN, _TWO_VECTORS = 16, 2 * _VECTOR
"""Where a row is quantised in groups: the threads that keep to it, and what each takes."""
_SMALLEST_BITS = int.from_bytes(struct.pack(">f", SMALLEST_MAGNITUDE))
_INFINITY = 0x7F800000
Given = Callable[[Expr, Expr], Expr]
"""What the weight holds for a row and a column of A."""


@dataclass(frozen=True)
class PrologueKernel(Kernel):
    """If `operand` is x's own `dtype` it gathers columns, and else it quantises."""

    target: Target
    dtype: DType
    operand: DType
    group: int = 0
    static: bool = False
    """Whether it quantises by the scale that it is given."""
    by_expert: bool = False
    """Whether each row of A has an expert, whose own columns or scale it takes."""

    outputs = "A", "Scales"

    @property
    def name(self) -> str:
        unit = f"groups_of_{self.group}" if self.group else "rows"
        quantising = f"quantize_{self.operand.spelling}_{unit}" + "_static" * self.static
        return ("gather" if self.operand is self.dtype else quantising) + "_by_expert" * self.by_expert

    @property
    def signature(self) -> dict[str, str]:
        """X's rows are `x_row` vectors apart, and A's hold `vectors`. The weight gives the columns or the scale.

        It need not wait to quantise if the kernel before it `holds_next`, and writes nothing that it reads.
        By expert, those are `stride` vectors apart, and a row is made of X's row in `Tokens`, if it `gathers`.
        """
        experts = {"Owners": "*int32", "stride": "int64", "Tokens": "*int32", "gathers": "int32"}
        side = {"Given": "*int32" if self.operand is self.dtype else "*float32", "Scales": "*float32"}
        sizes = {"m": "int32", "k": "int32", "vectors": "int32", "x_row": "int64", "waits": "int32"}
        return (
            {"X": f"*{self.dtype.storage}", "A": f"*{self.operand.storage}"}
            | side
            | sizes
            | (experts if self.by_expert else {})
        )

    def body(self, **args: Expr) -> None:
        m, k, vectors = args["m"], args["k"], args["vectors"]
        x = _whole(buffer_at(args["X"], (m, ceil_div(k, _VECTOR) * _VECTOR), (args["x_row"] * _VECTOR, 1)))
        a = buffer_at(args["A"], (m, vectors * _VECTOR), (T.cast(vectors, "int64") * _VECTOR, 1))
        if self.by_expert:
            tokens, owners = (buffer_at(args[name], (m,)) for name in ("Tokens", "Owners"))
            x = replace(x, gather=lambda row: T.if_then_else(args["gathers"] != 0, tokens[row], row), rows=m)
        of_weight = buffer_at(args["Given"], (m, vectors * _VECTOR), (args.get("stride", 0) * 4, 1))

        def given(row: Expr, col: Expr) -> Expr:
            return of_weight[owners[row] if self.by_expert else 0, col]

        if self.operand is self.dtype:
            _gather(self.target, x, a, given)
        elif self.group:
            scales = buffer_at(args["Scales"], (ceil_div(k, self.group), m), (T.cast(m, "int64"), 1))
            _quantise_groups(self, x, a, scales, given, args["waits"])
        else:
            _quantise_rows(self, x, a, buffer_at(args["Scales"], (m,)), given, args["waits"])


def _whole(matrix: Buffer) -> View:
    return View(matrix, (0, 0), (1, _VECTOR))


def _passes(a: Buffer) -> Expr:
    """How often a block's threads must each take a vector to cover a row."""
    return ceil_div(a.shape[1], _THREADS * _VECTOR)


def _vector_in(number: Expr) -> Expr:
    """The thread's, in one of those passes."""
    return number * _THREADS + T.get_thread_binding()


@T.macro
def _gather(target: Target, x: View, a: Buffer, columns: Given) -> None:
    """A column that x lacks gives zeros."""
    across = _passes(a)
    with T.Kernel(a.shape[0] * across, threads=_THREADS) as block:
        row, part = divide(block, across)
        col = _vector_in(part) * _VECTOR
        follow_predecessor(target)
        if col < a.shape[1]:
            sources, values = T.alloc_local((_VECTOR,), "int32"), T.alloc_local((_VECTOR,), x.dtype)
            for i in T.unroll(2):
                for v in T.vectorized(4):
                    sources[i * 4 + v] = columns(row, col + i * 4 + v)
            for v in T.unroll(_VECTOR):
                load_vector(values, v, x, (row, T.Select(sources[v] < 0, x.buffer.shape[1], sources[v])), 1)
            store_vector(values, 0, _whole(a), (row, col), _VECTOR)


@T.macro
def _load(values: Buffer, largest: Buffer, x: View, at: tuple[Expr, Expr]) -> None:
    """Magnitudes are compared by their bits, so that a NaN wins and reaches the scale."""
    for i in T.unroll(values.shape[0] // _VECTOR):
        load_vector(values, i * _VECTOR, x, (at[0], at[1] + i * _VECTOR), _VECTOR)
    for v in T.unroll(values.shape[0]):
        largest[0] = T.max(largest[0], T.reinterpret(T.cast(values[v], "float32"), "int32") & 0x7FFFFFFF)


def _alloc_largest() -> Buffer:
    largest = T.alloc_local((1,), "int32")
    T.buffer_store(largest, _SMALLEST_BITS, [0])
    return largest


def _share(largest: Buffer, lanes: int) -> None:
    for bit in powers(lanes):
        T.buffer_store(largest, T.max(largest[0], held("other", T.shfl_xor(largest[0], bit, lanes))), [0])


def _scale(how: PrologueKernel, largest: Buffer, given: Given, row: Expr) -> Expr:
    """A given one is e4m3fn's, and becomes a NaN beside an x that is not finite."""
    if not how.static:
        return held("scale", T.reinterpret(largest[0], "float32") / LARGEST[how.operand])
    scale = given(row, 0) * (2 if how.operand is E4M3FNUZ else 1)
    return held("scale", T.Select(largest[0] < _INFINITY, scale, T.reinterpret(largest[0] | 1 << 22, "float32")))


def _ratio(how: PrologueKernel, value: Expr, scale: Expr, inverse: Expr) -> Expr:
    """By a group's own scale, one correction gives every 16-bit value the code that division would, and is quicker."""
    if how.static:
        most = float(LARGEST[how.operand])
        return T.min(T.max(value / scale, -most - (how.operand is INT8)), most)
    near = held("near", value * inverse)
    rest = T.call_pure_extern("float32", "fmaf", -near, scale, value)
    return T.call_pure_extern("float32", "fmaf", rest, inverse, near)


@T.macro
def _store(how: PrologueKernel, values: Buffer, scale: Expr, a: Buffer, at: tuple[Expr, Expr]) -> None:
    if at[1] < a.shape[1]:
        codes, ratios, inverse = (
            T.alloc_local(values.shape, a.dtype),
            T.alloc_local((2,), "float32"),
            held("inverse", 1 / scale),
        )
        for pair in T.unroll(values.shape[0] // 2):
            for v in T.unroll(2):
                ratios[v] = _ratio(how, T.cast(values[2 * pair + v], "float32"), scale, inverse)
            for v in (T.unroll if how.operand is INT8 or how.target.is_amd else T.vectorized)(2):
                ratio = T.cast(T.nearbyint(ratios[v]), "int32") if how.operand is INT8 else ratios[v]
                codes[2 * pair + v] = T.cast(ratio, a.dtype)
        for i in T.unroll(values.shape[0] // _VECTOR):
            store_vector(codes, i * _VECTOR, _whole(a), (at[0], at[1] + i * _VECTOR), _VECTOR)


@T.macro
def _quantise_groups(how: PrologueKernel, x: View, a: Buffer, scales: Buffer, given: Given, waits: Expr) -> None:
    """Neighbouring lanes take a group. The scales are [groups, M], in which order a tile's lie together.

    A block takes a few groups of a few rows, so that narrow rows leave few of its threads idle.
    """
    lanes, across, height = how.group // _TWO_VECTORS, ceil_div(a.shape[1], _RUN * _TWO_VECTORS), _THREADS // _RUN
    with T.Kernel(ceil_div(a.shape[0], height) * across, threads=_THREADS) as block:
        (down, part), thread = divide(block, across), T.get_thread_binding()
        row, place = down * height + thread // _RUN, part * _RUN + thread % _RUN
        values, largest = T.alloc_local((_TWO_VECTORS,), x.dtype), _alloc_largest()
        follow_predecessor(how.target, waits=waits)
        _load(values, largest, x, (row, place * _TWO_VECTORS))
        _share(largest, lanes)
        if row < a.shape[0]:
            scale = _scale(how, largest, given, row)
            if place % lanes == 0 and place // lanes < scales.shape[0]:
                scales[place // lanes, row] = scale
            _store(how, values, scale, a, (row, place * _TWO_VECTORS))
        outlast_predecessor(how.target, waits)


@T.macro
def _quantise_rows(how: PrologueKernel, x: View, a: Buffer, scales: Buffer, given: Given, waits: Expr) -> None:
    """A block takes a row. Unless its scale is given, it reads it twice."""
    lanes, turns = how.target.warp_size, _passes(a)
    with T.Kernel(a.shape[0], threads=_THREADS) as row:
        thread, values, largest = T.get_thread_binding(), T.alloc_local((_VECTOR,), x.dtype), _alloc_largest()
        of_warps = T.alloc_shared((_THREADS // lanes,), "int32")
        follow_predecessor(how.target, waits=waits)
        for turn in T.serial(turns):
            at = row, _vector_in(turn) * _VECTOR
            _load(values, largest, x, at)
            if how.static:
                _store(how, values, _scale(how, largest, given, row), a, at)
        _share(largest, lanes)
        if thread % lanes == 0:
            of_warps[thread // lanes] = largest[0]
        T.sync_threads()
        for warp in T.unroll(_THREADS // lanes):
            largest[0] = T.max(largest[0], of_warps[warp])
        scale = _scale(how, largest, given, row)
        if thread == 0:
            scales[row] = scale
        if not how.static:
            for turn in T.serial(turns):
                at = row, _vector_in(turn) * _VECTOR
                load_vector(values, 0, x, at, _VECTOR)
                _store(how, values, scale, a, at)
        outlast_predecessor(how.target, waits)
