"""The PrimFuncs around the schedules: one of a fixed shape, and one that is told its shape at run time."""

from typing import Any

import tilelang.language as T

from ..compiler._tilelang import buffer_at, pointer, without_last_parameters
from ..intrinsics.emit._tilelang import Buffer, Expr
from ..intrinsics.isa.dtypes import FP32
from ..intrinsics.layout.banks import VECTOR_BYTES
from ..intrinsics.layout.bits import ceil_div
from .decode import decode
from .finish import BiasAndActivation
from .persistent import persistent
from .plan import Plan
from .problem import Problem, Shape
from .sums import WIDTH, add_splits
from .tiled import tiled
from .work import PASS_CONFIGS, Work

_SCHEDULES = {"persistent": persistent, "tiled": tiled, "decode": decode}
_LITTLE_PROVING = {"arith.z3_rlimit": 100}
"""No mask on a run-time extent can be proved away, and trying would take most of the build's time."""


def fixed(plan: Plan[Any], shape: Shape) -> T.PrimFunc:
    problem = plan.problem
    a_shape, b_shape = problem.operand_shapes(shape)

    @T.prim_func
    def tl_matmul(
        A: T.Tensor(a_shape, problem.dtype.storage),
        B: T.Tensor(b_shape, problem.dtype.storage),
        C: T.Tensor((shape.m, shape.n), problem.out.storage),
    ) -> None:
        T.annotate_pass_configs(PASS_CONFIGS)
        _SCHEDULES[plan.recipe.schedule](Work(plan, shape, A, B, C))

    return tl_matmul


def general(plan: Plan[Any], c_is_aligned: bool) -> T.PrimFunc:
    """Takes addresses, and strides in 16-byte vectors. The operands' rows must be whole ones, padded with zeros.

    C's strides count vectors too if it is aligned, and else elements. A preshuffled B has no strides and no batches,
    and only its product has a bias and an activation. `Device` is any tensor: it names the GPU and the stream.
    It has only those parameters for scales that its format needs.
    """
    problem, size = plan.problem, T.dynamic("size")
    vector = VECTOR_BYTES // problem.dtype.itemsize
    c_vector = VECTOR_BYTES // problem.out.itemsize if c_is_aligned else 1
    wide_bias = problem.out if problem.out.itemsize == 4 else FP32  # A bias has this dtype, or the output's.
    schedule, is_batched = _SCHEDULES[plan.recipe.schedule], not problem.b_preshuffle and not plan.recipe.is_split

    def matrices(at: Expr, vector: int, shape: tuple[Expr, ...], row: Expr, count: Expr, batch: Expr) -> Buffer:
        """In multiples of `vector`, so that the emitters can prove their accesses aligned."""
        extents = count, shape[0], ceil_div(shape[1], vector) * vector
        return buffer_at(at, extents[not is_batched :], (batch * vector, row * vector, 1)[not is_batched :])

    @T.prim_func
    def tl_matmul(
        Device: T.Tensor((size,), "uint8"),
        A: pointer(problem.dtype.storage),
        B: pointer(plan.emitter._b.dtype.storage),
        C: pointer(problem.out.storage),
        Shares: pointer(problem.accum.storage),
        Bias: pointer(problem.out.storage),
        WideBias: pointer(wide_bias.storage),
        bias: T.int32,
        activation: T.int32,
        m: T.int32,
        n: T.int32,
        k: T.int32,
        batches: T.int32,
        splits: T.int32,
        a_batches: T.int32,
        a_batch: T.int64,
        a_row: T.int64,
        b_batches: T.int32,
        b_batch: T.int64,
        b_row: T.int64,
        c_row: T.int64,
        BScales: pointer((problem.format.scale if problem.format else FP32).storage),
        AScales: pointer("float32"),
        a_scales_row: T.int64,
        a_scales_group: T.int64,
    ) -> None:
        T.annotate_pass_configs(PASS_CONFIGS | _LITTLE_PROVING)
        shape = Shape(m, n, k, batches if is_batched else 1)
        a_shape, b_shape = problem.operand_shapes(shape)
        A, C = (
            matrices(A, vector, a_shape, a_row, a_batches, a_batch),
            matrices(C, c_vector, (m, n), c_row, batches, c_row * m),
        )
        scales = _scales(problem, shape, AScales, (a_scales_row, a_scales_group), BScales)
        if problem.b_preshuffle:
            B, biases = buffer_at(B, b_shape), [buffer_at(Bias, [n]), buffer_at(WideBias, [n])]
            finish = BiasAndActivation(
                biases, bias, activation, [] if problem.group else [*scales.values()], plan.product.gain
            )
        else:
            B, finish = matrices(B, vector, b_shape, b_row, b_batches, b_batch), None
        if plan.recipe.is_split:
            Shares = buffer_at(Shares, (splits, m, ceil_div(n, WIDTH) * WIDTH))
            schedule(Work(plan, shape, A, B, Shares, splits, scales=scales))
            add_splits(Shares, C, finish, problem.target)
        else:
            schedule(Work(plan, shape, A, B, C, finish=finish, scales=scales))

    return without_last_parameters(tl_matmul, 3 if problem.is_int4 else 0 if problem.format else 4)


def _scales(problem: Problem, shape: Shape, a: Expr, a_strides: tuple[Expr, Expr], b: Expr) -> dict[str, Buffer]:
    if problem.format is None:
        return {}
    groups = ceil_div(shape.k, problem.group) if problem.group else 1
    of_a = {} if problem.is_int4 else {"A": buffer_at(a, (shape.m, groups), a_strides)}
    return of_a | {"B": buffer_at(b, problem.format.scales_shape(shape.n, shape.k))}
