"""Sparse, 4-bit and block-scaled products on a warp or a warpgroup, and TMA's other modes."""

import pytest
import tilelang.language as T
import torch
from cases import one_in
from places import E2M1, newest, nibbles, run, unset

import tl_ext

M, N, K = 64, 32, 256


def on_a_gpu(*rest):
    return pytest.param("cuda", *rest, marks=pytest.mark.cuda)


@newest
@pytest.mark.parametrize(
    ("target", "dtype", "threads"),
    [
        *one_in(
            3,
            [
                ("sm_80", "float16", 128),
                ("sm_80", "int8", 128),
                ("sm_80", "float32", 128),
                ("sm_90a", "int8", 128),
                ("sm_90a", "bfloat16", 128),
                ("sm_90a", "float32", 128),
            ],
        ),
        on_a_gpu("float16", 64),  # Without a whole warpgroup it takes mma.sp.
        on_a_gpu("int8", 128),
    ],
)
def test_sparse_products(target, dtype, threads):
    chunk, accum = 2 if dtype == "float32" else 4, "int32" if dtype == "int8" else "float32"
    meta = torch.int32 if dtype == "int8" else torch.int16
    words = K // chunk // (2 * meta.itemsize)
    meta_name = str(meta).removeprefix("torch.")

    @T.prim_func
    def main(
        A: T.Tensor((M, K // 2), dtype),
        E: T.Tensor((M, words), meta_name),
        B: T.Tensor((N, K), dtype),
        C: T.Tensor((M, N), accum),
    ):
        with T.Kernel(1, threads=threads):
            a, b, e = (
                T.alloc_shared((M, K // 2), dtype),
                T.alloc_shared((N, K), dtype),
                T.alloc_shared((M, words), meta_name),
            )
            c = T.alloc_fragment((M, N), accum)
            T.copy(A, a)
            T.copy(B, b)
            T.copy(E, e)
            T.clear(c)
            T.gemm_sp(a, e, b, c, transpose_B=True)
            T.copy(c, C)

    places = torch.rand(M, K // chunk, chunk).argsort(-1)[..., : chunk // 2].sort(-1).values
    stored, b = torch.randint(-9, 10, places.shape), torch.randint(-9, 10, (N, K))
    a = torch.zeros(M, K // chunk, chunk, dtype=torch.int64).scatter(-1, places, stored).flatten(1)
    codes = places[..., 0] * 10 + 4 if chunk == 2 else places[..., 0] + 4 * places[..., 1]
    e = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(meta)
    kind = getattr(torch, dtype)
    *_, c = run(main, target, stored.flatten(1).to(kind), e, b.to(kind), unset((M, N), getattr(torch, accum)))
    assert torch.equal(c.double(), (a @ b.T).double())


@newest
def test_a_product_of_int4():
    @T.prim_func
    def main(A: T.Tensor((M, K), "int4"), B: T.Tensor((N, K), "int4"), C: T.Tensor((M, N), "int32")):
        with T.Kernel(1, threads=128):
            a, b, c = T.alloc_shared((M, K), "int4"), T.alloc_shared((N, K), "int4"), T.alloc_fragment((M, N), "int32")
            T.copy(A, a)
            T.copy(B, b)
            T.clear(c)
            T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    a, b = (torch.randint(-128, 128, (rows, K // 2), dtype=torch.int8) for rows in (M, N))
    *_, c = run(main, "sm_80", a, b, unset((M, N), torch.int32))
    assert torch.equal(c, ((nibbles(a) + 8) % 16 - 8) @ ((nibbles(b) + 8) % 16 - 8).T)


@newest
def test_a_product_of_nvfp4():
    @T.prim_func
    def main(
        X: T.Tensor((2, 128, K), "float4_e2m1fn"),
        Scales: T.Tensor((2, 128, K // 64), "uint32"),
        C: T.Tensor((128, 128), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((128, K), "float4_e2m1fn"), T.alloc_shared((128, K), "float4_e2m1fn")
            of_a, of_b = T.alloc_shared((128, K // 64), "uint32"), T.alloc_shared((128, K // 64), "uint32")
            c, landed = T.alloc_fragment((128, 128), "float32"), T.alloc_barrier(128)
            T.tma_copy(X[0, :, :], a, barrier=landed)
            T.tma_copy(X[1, :, :], b, barrier=landed)
            T.mbarrier_arrive(landed)
            for i, j in T.Parallel(128, K // 64):
                of_a[i, j], of_b[i, j] = Scales[0, i, j], Scales[1, i, j]
            T.mbarrier_wait_parity(landed, 0)
            T.clear(c)
            T.mma_gemm_blockscaled(
                a, b, c, of_a, of_b, transpose_B=True, k_start=0, sf_a_granularity_k=16, sf_b_granularity_k=16
            )
            T.copy(c, C)

    codes, scales = torch.randint(256, (2, 128, K // 2), dtype=torch.uint8), torch.randint(1, 9, (2, 128, K // 16)) / 2
    given = codes.view(torch.float4_e2m1fn_x2), scales.to(torch.float8_e4m3fn).view(torch.uint32)
    *_, c = run(main, "sm_120", *given, unset((128, 128), torch.float32))
    a, b = E2M1[nibbles(codes)].double() * scales.repeat_interleave(16, -1)
    assert torch.equal(c.double(), a @ b.T)


@newest
@pytest.mark.parametrize(
    ("target", "stride", "dilation"), [*one_in(2, [("sm_90a", 2, 1), ("sm_90a", 1, 2)]), on_a_gpu(2, 1)]
)
def test_im2col(target, stride, dilation):
    x = torch.randn(4, 8, 16, 64).half()
    pixels = 4 * 8 * 16 // stride**2

    @T.prim_func
    def main(X: T.Tensor(x.shape, "float16"), Y: T.Tensor((pixels, 9 * 64), "float16")):
        with T.Kernel(pixels // 64, threads=128) as block:
            tile = T.alloc_shared((64, 64), "float16")
            for tap in T.Pipelined(9, num_stages=2):
                T.im2col(X, tile, block, tap, 3, stride, dilation, dilation)
                for i, j in T.Parallel(64, 64):
                    Y[block * 64 + i, tap * 64 + j] = tile[i, j]

    assert "tma_load_im2col" in tl_ext.compile(main, "sm_90a").get_kernel_source()
    _, y = run(main, target, x, unset((pixels, 9 * 64), x.dtype))
    columns = torch.nn.functional.unfold(x.permute(0, 3, 1, 2).float(), 3, dilation, dilation, stride)
    assert torch.equal(y.float(), columns.view(4, 64, 9, -1).permute(0, 3, 2, 1).reshape(y.shape))


def summed_by_tma(dtype):
    @T.prim_func
    def main(X: T.Tensor((3, 32, 64), dtype), Y: T.Tensor((40, 128), dtype)):
        with T.Kernel(3, threads=128) as block:
            tile = T.alloc_shared((32, 64), dtype)
            for i, j in T.Parallel(32, 64):
                tile[i, j] = X[block, i, j]
            T.fence_proxy_async()
            T.atomic_add(Y[8:40, 64:128], tile, use_tma=True)

    return main


@pytest.mark.parametrize(
    ("target", "dtype"), [*one_in(2, [("sm_90a", "float32"), ("sm_90a", "bfloat16")]), on_a_gpu("float32")]
)
def test_sums_by_tma(target, dtype):
    x, y = (torch.randint(-30, 30, shape).to(getattr(torch, dtype)) for shape in [(3, 32, 64), (40, 128)])
    expected = y.clone()
    expected[8:, 64:] += x.sum(0)
    assert torch.equal(run(summed_by_tma(dtype), target, x, y)[1], expected)
    report = tl_ext.check(summed_by_tma(dtype), "sm_90a")
    assert "tma_store_add" in report.source
    assert not report.faults
