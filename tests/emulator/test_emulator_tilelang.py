"""The emulator on kernels that we did not write: plain TileLang."""

import pytest
import tilelang.language as T
import torch
from cases import one_in

import tl_ext

M, N, K = 200, 144, 320
VENDORS = pytest.mark.parametrize("target", ["sm_80", "gfx942"])


def gemm(dtype, accum, b_transposed, target):
    tile, in_tmem = 128 if target == "sm_100a" and dtype != "float16" else 64, target == "sm_100a"

    @T.prim_func
    def main(
        A: T.Tensor((M, K), dtype), B: T.Tensor((N, K) if b_transposed else (K, N), dtype), C: T.Tensor((M, N), accum)
    ):
        with T.Kernel(T.ceildiv(N, tile), T.ceildiv(M, tile), threads=128) as (col, row):
            a, b = T.alloc_shared((tile, 64), dtype), T.alloc_shared((tile, 64) if b_transposed else (64, tile), dtype)
            c = T.alloc_fragment((tile, tile), accum)
            if in_tmem:
                sums, done = T.alloc_tmem((tile, tile), accum), T.alloc_barrier(1)
            T.use_swizzle(3)
            T.clear(c)
            for k in T.Pipelined(K // 64, num_stages=2):
                T.copy(A[row * tile, k * 64], a)
                T.copy(B[(col * tile, k * 64) if b_transposed else (k * 64, col * tile)], b)
                if in_tmem:
                    T.gemm(a, b, sums, transpose_B=b_transposed, mbar=done, clear_accum=k == 0)
                else:
                    T.gemm(a, b, c, transpose_B=b_transposed)
            if in_tmem:
                T.copy(sums, c)
            T.copy(c, C[row * tile, col * tile])

    return main


@pytest.mark.parametrize(
    ("target", "dtype", "b_transposed"),
    one_in(
        4,
        [
            ("sm_80", "float16", False),
            ("sm_80", "int8", True),
            ("sm_80", "float32", True),
            ("sm_89", "float8_e4m3fn", True),
            ("sm_90a", "float16", False),
            ("sm_90a", "bfloat16", True),
            ("sm_90a", "int8", True),
            ("sm_90a", "float8_e4m3fn", True),
            ("sm_100a", "bfloat16", False),
            ("sm_100a", "float16", True),
            ("sm_100a", "int8", True),
            ("sm_100a", "float8_e5m2", False),
            ("sm_120", "float16", True),
            ("gfx942", "bfloat16", False),
            ("gfx942", "int8", True),
            ("gfx942", "float8_e4m3fnuz", True),
            ("gfx950", "float16", True),
            ("gfx1100", "float16", True),
            ("gfx1201", "float16", False),
        ],
    ),
)
def test_gemm(target, dtype, b_transposed):
    accum = "int32" if dtype == "int8" else "float32"
    a, b = torch.randint(-3, 4, (M, K)), torch.randint(-3, 4, (K, N))
    c = torch.full((M, N), -(2**31) if dtype == "int8" else torch.nan, dtype=getattr(torch, accum))
    operands = (x.contiguous().to(getattr(torch, dtype)) for x in (a, b.T if b_transposed else b))
    kernel = tl_ext.compile(gemm(dtype, accum, b_transposed, target), target)
    assert {"sm_90a": "wgmma_ss", "sm_100a": "tcgen05mma_"}.get(target, "") in kernel.get_kernel_source()
    kernel.emulate(*operands, c)
    assert torch.equal(c.double(), (a @ b).double())


def test_hoppers_gemm_from_registers_and_its_tma_stores():
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), B: T.Tensor((2, 64, 64), "float16"), C: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            tile, out = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            T.copy(A, a)
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(B[k, :, :], tile)
                T.gemm(a, tile, c)
            T.copy(c, out)
            T.copy(out, C)

    kernel = tl_ext.compile(main, "sm_90a")
    assert [name for name in ("wgmma_rs", "tma_store") if name not in kernel.get_kernel_source()] == []
    a, b, c = torch.randint(-3, 4, (64, 64)), torch.randint(-3, 4, (2, 64, 64)), torch.full((64, 64), torch.nan).half()
    kernel.emulate(a.half(), b.half(), c)
    assert torch.equal(c, (a @ b.sum(0)).half())


@VENDORS
def test_reductions_atomics_symbols_and_scalars(target):
    rows = T.dynamic("rows")

    @T.prim_func
    def softmax(
        X: T.Tensor((rows, 256), "float16"),
        scale: T.float32,
        Y: T.Tensor((rows, 256), "float32"),
        Sums: T.Tensor((256,), "float32"),
    ):
        with T.Kernel(rows, threads=128) as row:
            x, total = T.alloc_fragment((1, 256), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(X[row, 0], x)
            T.reduce_max(x, total, dim=1)
            for j in T.Parallel(256):
                x[0, j] = T.exp((x[0, j] - total[0]) * scale)
            T.reduce_sum(x, total, dim=1)
            for j in T.Parallel(256):
                Y[row, j] = x[0, j] / total[0]
                T.atomic_add(Sums[j], x[0, j] / total[0])

    x, y, sums = torch.randn(7, 256).half(), torch.full((7, 256), torch.nan), torch.zeros(256)
    tl_ext.compile(softmax, target).emulate(x, 0.5, y, sums)
    expected = (x.double() * 0.5).softmax(1)
    torch.testing.assert_close((y, sums), (expected.float(), expected.sum(0).float()))


@VENDORS
def test_shuffles_and_static_shared_memory(target):
    @T.prim_func
    def main(Y: T.Tensor((5, 128), "int32")):
        with T.Kernel(1, threads=128):
            t, mirror = T.get_thread_binding(), T.alloc_shared((128,), "int32", scope="shared")
            Y[0, t], Y[1, t] = T.shfl_xor(t, 5), T.shfl_sync(t, 3, width=8)
            Y[2, t], Y[3, t] = T.shfl_down(t, 2), T.shfl_up(t, 3, width=16)
            mirror[t] = t
            Y[4, t] = mirror[127 - t]

    y, t = torch.full((5, 128), -1, dtype=torch.int32), torch.arange(128, dtype=torch.int32)
    tl_ext.compile(main, target).emulate(y)
    expected = t ^ 5, t // 8 * 8 + 3, torch.where(t % 32 < 30, t + 2, t), torch.where(t % 16 >= 3, t - 3, t), 127 - t
    assert torch.equal(y, torch.stack(expected))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_arithmetic_on_pairs(dtype):
    @T.prim_func
    def main(X: T.Tensor((2, 256), dtype), Y: T.Tensor((256,), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(256):
                Y[i] = T.max(X[0, i] * X[1, i] + X[0, i], X[1, i] - X[0, i])

    x = torch.randint(-9, 10, (2, 256)).to(getattr(torch, dtype))
    tl_ext.compile(main, "sm_80").emulate(x, y := torch.full_like(x[0], torch.nan))
    assert torch.equal(y, torch.maximum(x[0] * x[1] + x[0], x[1] - x[0]))


def test_several_kernels_a_workspace_and_a_result():
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n,), "int32"), Y: T.Tensor((n,), "int32")):
        doubled = T.alloc_global((n,), "int32")
        with T.Kernel(n, threads=1) as i:
            doubled[i] = 2 * X[i]
        with T.Kernel(n, threads=1) as i:
            Y[i] = doubled[n - 1 - i]

    x = torch.arange(-4, 7, dtype=torch.int32)
    assert torch.equal(tl_ext.compile(main.with_attr("tilelang_out_idx", [-1]), "sm_80").emulate(x), 2 * x.flip(0))
    expected = 2 * x.flip(0)
    tl_ext.compile(main, "sm_80").emulate(x, x)
    assert torch.equal(x, expected)


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        *(("sm_89", dtype) for dtype in ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")),
        *(("gfx942", dtype) for dtype in ("float8_e4m3fnuz", "float8_e5m2fnuz")),
    ],
)
def test_every_small_float_converts_as_in_torch(target, dtype):
    small = getattr(torch, dtype)
    codes = torch.arange(256**small.itemsize).to(torch.uint8 if small.itemsize == 1 else torch.int16).view(small)
    finite = codes.float()[codes.float().isfinite()].unique()
    ties = (finite[1:].double() + finite[:-1].double()).div(2).float()
    values = torch.cat([finite, ties, ties.nextafter(finite[1:]), ties.nextafter(finite[:-1])])
    values = torch.nn.functional.pad(values, (0, 4 * len(codes) - len(values)))

    @T.prim_func
    def main(
        S: T.Tensor(codes.shape, dtype),
        W: T.Tensor(codes.shape, "float32"),
        F: T.Tensor(values.shape, "float32"),
        R: T.Tensor(values.shape, dtype),
    ):
        with T.Kernel(len(codes) // 256, threads=64) as block:
            T.copy(S[block * 256 : block * 256 + 256], W[block * 256 : block * 256 + 256])
            T.copy(F[block * 1024 : block * 1024 + 1024], R[block * 1024 : block * 1024 + 1024])

    widened, rounded = torch.zeros(codes.shape), torch.ones_like(values).to(small)
    tl_ext.compile(main, target).emulate(codes, widened, values, rounded)
    torch.testing.assert_close(widened, codes.float(), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(rounded.float(), values.to(small).float())
