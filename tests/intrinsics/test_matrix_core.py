"""Kernels as people write them on TileLang's MFMA emitters, with our imports."""

import inspect
from itertools import product

import pytest
import tilelang
import tilelang.language as T
import torch
from cases import one_in
from tilelang.rocm.intrinsics import mfma_macro_generator as theirs

import tl_ext
from tl_ext import intrinsics
from tl_ext.intrinsics import MatrixCoreIntrinEmitter, MatrixCorePreshuffleIntrinEmitter, make_mfma_swizzle_layout

CLASSES = ["MatrixCoreIntrinEmitter", "MatrixCorePreshuffleIntrinEmitter"]


def matmul(M, N, K, dtype, accum, *, direct=False, out="global", **options):
    shuffled, a_t, b_t = (options.get(name) for name in ("b_preshuffle", "a_transposed", "b_transposed"))
    make = MatrixCorePreshuffleIntrinEmitter if shuffled else MatrixCoreIntrinEmitter
    e = make(
        dtype, dtype, accum, warp_row_tiles=32, warp_col_tiles=64, chunk=64 if dtype == "float32" else 128, **options
    )
    bm, bn, bk, tile, step = 64, 128, e.chunk, e.micro_size_y, e.micro_size_k * e.k_pack

    def a_shape(m, k):
        return (k, m) if a_t else (m, k)

    def b_shape(n, k):
        if shuffled:
            return (n // tile, k // step, tile, step) if b_t else (k // step, n // tile, step, tile)
        return (n, k) if b_t else (k, n)

    @T.prim_func
    def main(A: T.Tensor(a_shape(M, K), dtype), B: T.Tensor(b_shape(N, K), dtype), C: T.Tensor((M, N), accum)):
        with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=e.threads) as (bx, by):
            a_tile, b_tile = T.alloc_shared(a_shape(bm, bk), dtype), T.alloc_shared(b_shape(bn, bk), dtype)
            a = T.alloc_local(e.warp_rows * e.k_pack * e.local_size_a, dtype)
            b = T.alloc_local(e.warp_cols * e.k_pack * e.local_size_b, dtype)
            c = T.alloc_local(e.warp_rows * e.warp_cols * e.local_size_out, accum)
            T.annotate_layout({a_tile: make_mfma_swizzle_layout(a_tile), b_tile: make_mfma_swizzle_layout(b_tile)})
            T.use_swizzle(panel_size=3)
            T.clear(c)
            for ko in T.Pipelined(K // bk, num_stages=0):
                T.copy(A[a_shape(by * bm, ko * bk)], a_tile)
                if not direct:
                    corner = b_shape(bx * bn, ko * bk)[:2] + (0, 0) * bool(shuffled)
                    T.copy(B[corner], b_tile)
                for ki in T.serial(bk // step):
                    e.ldmatrix_a(a, a_tile, ki)
                    if direct:
                        e.ldmatrix_b(b, B, ko * (bk // step) + ki, pid_m=by, pid_n=bx)
                    else:
                        e.ldmatrix_b(b, b_tile, ki)
                    e.mfma(a, b, c)
            if out == "global":
                e.stmatrix(c, C, pid_m=by, pid_n=bx)
            elif out == "shared":
                c_tile = T.alloc_shared((bm, bn), accum)
                e.stmatrix(c, c_tile)
                T.copy(c_tile, C[by * bm, bx * bn])
            else:
                c_blocks = T.alloc_shared((bm // tile, bn // tile, tile, tile), accum)
                e.stmatrix(c, c_blocks)
                for i, j in T.Parallel(bm, bn):
                    C[by * bm + i, bx * bn + j] = c_blocks[i // tile, j // tile, i % tile, j % tile]

    return main, e


def assert_right(M, N, K, dtype, accum, **options):
    program, e = matmul(M, N, K, dtype, accum, **options)
    size = 128 if dtype == "int8" else 3
    a, b = (torch.randint(-size, size, shape) for shape in [(M, K), (K, N)])
    left, right = (x.to(getattr(torch, dtype)) for x in (a.T if e.a_transposed else a, b.T if e.b_transposed else b))
    if e.b_preshuffle:
        right = tl_ext.shuffle_weight(right, (e.micro_size_y, e.micro_size_k), e.k_pack, e.b_transposed)
    c = torch.full((M, N), -(2**31) if accum == "int32" else torch.nan, dtype=getattr(torch, accum))
    tl_ext.compile(program).emulate(left.contiguous(), right.contiguous(), c)
    assert torch.equal(c.double(), (a @ b).double())


@pytest.mark.parametrize(("k_pack", "b_transposed", "direct"), one_in(7, product([1, 2], [True, False], [False, True])))
def test_preshuffled_int8(k_pack, b_transposed, direct):
    options = {"k_pack": k_pack, "b_transposed": b_transposed, "direct": direct}
    assert_right(256, 256, 256 * k_pack, "int8", "int32", b_preshuffle=True, **options)


@pytest.mark.parametrize(
    ("dtype", "options"),
    one_in(
        3,
        [
            ("float16", {"out": "blocks", "a_transposed": True}),
            ("float16", {"out": "shared", "k_pack": 2, "b_preshuffle": True, "b_transposed": True}),
            ("float32", {"b_transposed": True, "k_pack": 4}),
            ("float8_e4m3fnuz", {"b_transposed": True}),
            ("int8", {"target": "gfx90a", "b_preshuffle": True, "b_transposed": True}),
            ("int8", {"target": "gfx950", "mfma_shape": (32, 32, 32), "b_preshuffle": True, "out": "blocks"}),
        ],
    ),
    ids=str,
)
def test_other_dtypes_outputs_and_targets(dtype, options):
    assert_right(128, 256, 384, dtype, "int32" if dtype == "int8" else "float32", **options)


def test_edges_are_masked():
    assert_right(100, 208, 256, "bfloat16", "float32", b_preshuffle=True, b_transposed=True, direct=True)


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("method", ["__init__", "ldmatrix_a", "ldmatrix_b", "mfma", "stmatrix"])
def test_parameters_and_defaults_are_tilelangs(name, method):
    def parameters(module):
        signature = inspect.signature(getattr(getattr(module, name), method))
        return [(each.name, str(each.default)) for each in signature.parameters.values()]

    assert parameters(intrinsics) == parameters(theirs)


@pytest.mark.filterwarnings("ignore:.*gfx950")
@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize(("dtype", "k_pack"), list(product([T.int8, T.float16, T.float32], [None, 2])))
def test_sizes_are_tilelangs(target, dtype, k_pack):
    def sizes(module):
        options = {"k_pack": k_pack, "target": tilelang.tvm.target.Target({"kind": "hip", "mcpu": target})}
        emitter = module.MatrixCoreIntrinEmitter(
            dtype, dtype, T.int32 if dtype == T.int8 else T.float32, False, True, 1, 4, 64, 32, 128, **options
        )
        return {name: value for name, value in vars(emitter).items() if type(value) is int}

    assert sizes(theirs).items() <= sizes(intrinsics).items()


@pytest.mark.parametrize(
    "option",
    [
        {"reduce_k": 2},
        {"num_elems_per_byte": 2},
        {"is_m_first": True},
        {"a_preshuffle": True},
        {"mfma_shape": (4, 4, 4)},
        {"b_dtype": "bfloat16"},
        {"target": "gfx1100"},
        {"warp_col_tiles": 24},
    ],
    ids=str,
)
def test_an_unsupported_value_is_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        MatrixCorePreshuffleIntrinEmitter(
            **{"accum_dtype": "float32", "warp_row_tiles": 16, "warp_col_tiles": 16, **option}
        )


def test_a_weight_shuffled_for_another_dtype_is_refused():
    """Its blocks are twice as wide as fp16's."""
    e = MatrixCorePreshuffleIntrinEmitter("float16", "float16", "float32", False, True, 1, 1, 16, 16, b_preshuffle=True)
    with pytest.raises(ValueError, match=r"has blocks of \(16, 16\)"):

        @T.prim_func
        def main(B: T.Tensor((4, 4, 16, 32), "float16")):
            with T.Kernel(1, threads=64):
                e.ldmatrix_b(T.alloc_local(4, "float16"), B, 0, pid_m=0, pid_n=0)
