"""tcgen05 beyond what our own kernels use, launch control, and Blackwell's modes of TMA."""

import pytest
import tilelang.language as T
import torch
from cases import one_in
from faults import checked_without
from places import E2M1, newest, nibbles, run, unset

TARGET = "sm_100a"
pytestmark = newest


def chained():
    """(A B^T) V, with the first product's result as an operand in TMEM."""

    @T.prim_func
    def main(
        A: T.Tensor((128, 64), "bfloat16"), B: T.Tensor((2, 64, 64), "bfloat16"), C: T.Tensor((2, 128, 64), "float32")
    ):
        with T.Kernel(1, threads=128):
            a, b, v = (T.alloc_shared(shape, "bfloat16") for shape in [(128, 64), (64, 64), (64, 64)])
            first, second = T.alloc_tmem((128, 64), "float32"), T.alloc_tmem((128, 64), "float32")
            operand, done = T.alloc_tmem((128, 64), "bfloat16"), T.alloc_barrier(1)
            wide, narrow = T.alloc_fragment((128, 64), "float32"), T.alloc_fragment((128, 64), "bfloat16")
            out = T.alloc_fragment((128, 64), "float32")
            T.copy(A, a)
            T.copy(B[0, :, :], b)
            T.copy(B[1, :, :], v)
            T.tcgen05_gemm(a, b, first, transpose_B=True, mbar=done, clear_accum=True)
            T.mbarrier_wait_parity(done, 0)
            T.copy(first, wide)
            T.copy(wide, narrow)
            for turn in T.serial(2):
                T.copy(narrow, operand)
                T.sync_threads()
                T.tcgen05_gemm(operand, v, second, mbar=done, clear_accum=True)
                T.mbarrier_wait_parity(done, 1 - turn)
                T.copy(second, out)
                T.copy(out, C[turn, :, :])
                for i, j in T.Parallel(128, 64):
                    narrow[i, j] = -narrow[i, j]

    return main


def test_an_operand_in_tensor_memory():
    a, b = torch.randint(-2, 3, (128, 64)), torch.randint(-2, 3, (2, 64, 64))
    *_, c = run(chained(), TARGET, a.bfloat16(), b.bfloat16(), unset((2, 128, 64), torch.float32))
    assert torch.equal(c, torch.stack([a, -a]) @ b[0].T @ b[1])


def test_check_follows_an_operand_in_tensor_memory():
    intact, without = checked_without(chained(), r"\.wait\(|tcgen05_st", TARGET)
    assert not intact.faults
    kinds = [{(each.kind, each.buffer) for each in report.faults} for report in without.values()]
    assert kinds == [{("race", "TMEM")}, {("uninitialised", "TMEM")}, {("race", "TMEM")}]


@pytest.mark.parametrize(
    ("blocks", "a_in_tmem", "dtype", "accum"),
    one_in(
        3, [(2, False, "float16", "float32"), (1, True, "float16", "float32"), (1, False, "float8_e4m3fn", "float16")]
    ),
)
def test_64_rows_in_a_block(blocks, a_in_tmem, dtype, accum):
    """Each case has another layout of the sums in TMEM."""

    @T.prim_func
    def main(A: T.Tensor((blocks, 64, 64), dtype), B: T.Tensor((64, 64), dtype), C: T.Tensor((blocks, 64, 64), accum)):
        with T.ClusterKernel(blocks, threads=128, cluster_dims=blocks) as block:
            a, b = (
                (T.alloc_tmem if a_in_tmem else T.alloc_shared)((64, 64), dtype),
                T.alloc_shared((64 // blocks, 64), dtype),
            )
            sums, c, done = T.alloc_tmem((64, 64), accum), T.alloc_fragment((64, 64), accum), T.alloc_cluster_barrier(1)
            held = T.alloc_fragment((64, 64), dtype)
            T.copy(A[block, :, :], held)
            T.copy(held, a)
            T.copy(B[block * 32, 0], b)
            T.fence_proxy_async()
            T.cluster_sync()
            if block == 0:
                T.tcgen05_gemm(a, b, sums, transpose_B=True, mbar=done, clear_accum=True, use_2cta=blocks == 2)
            T.mbarrier_wait_parity(done, 0)
            T.copy(sums, c)
            T.copy(c, C[block, :, :])

    a, b, kind = torch.randint(-3, 4, (blocks, 64, 64)), torch.randint(-3, 4, (64, 64)), getattr(torch, dtype)
    *_, c = run(main, TARGET, a.to(kind), b.to(kind), unset(a.shape, getattr(torch, accum)))
    assert torch.equal(c, a @ b.T)


TILES = 6


def pairs(is_scaled):
    """Each pair of blocks multiplies its tile of A by B, and then asks for another. A scaled A is fp4."""
    a_dtype, b_dtype = ("float4_e2m1fn", "float8_e4m3fn") if is_scaled else ("float16", "float16")

    @T.prim_func
    def main(
        A: T.Tensor((TILES * 256, 128), a_dtype),
        B: T.Tensor((128, 128), b_dtype),
        Scales: T.Tensor((2 * TILES + 1, 128), "uint32"),
        C: T.Tensor((TILES * 256, 128), "float32"),
        Owners: T.Tensor((2 * TILES,), "int32"),
    ):
        with T.ClusterKernel(2 * TILES, threads=128, cluster_dims=2) as block:
            T.pdl_sync()
            a = T.alloc_shared((128, 128), T.float4_e2m1_unpacked if is_scaled else a_dtype)
            b, sums, c = (
                T.alloc_shared((64, 128), b_dtype),
                T.alloc_tmem((128, 128), "float32"),
                T.alloc_fragment((128, 128), "float32"),
            )
            of_a, of_b = T.alloc_shared((128,), "uint32"), T.alloc_shared((128,), "uint32")
            if is_scaled:
                a_scales, b_scales = T.alloc_tmem((128, 4), "uint32"), T.alloc_tmem((128, 4), "uint32")
            landed, done, answered = (
                T.alloc_cluster_barrier(256),
                T.alloc_cluster_barrier(1),
                T.alloc_cluster_barrier(1),
            )
            answer, t, rank = (
                T.alloc_shared((4,), "uint32", scope="shared"),
                T.get_thread_binding(),
                T.block_rank_in_cluster(),
            )
            tile = T.alloc_var("int32", init=block)
            for turn in T.serial(TILES):
                T.tma_copy(A[tile * 128 : tile * 128 + 128, :], a, barrier=landed, annotations={"use_2cta": 1})
                T.tma_copy(B[rank * 64 : rank * 64 + 64, :], b, barrier=landed, annotations={"use_2cta": 1})
                if is_scaled:
                    of_a[t], of_b[t] = Scales[tile, t], Scales[2 * TILES, t]
                    T.sync_threads()
                    if t < 32:
                        T.tcgen05_sf_warp_transpose(of_a)
                        T.tcgen05_sf_warp_transpose(of_b)
                        T.fence_proxy_async()
                T.mbarrier_arrive(landed, 0)
                if rank == 0 and t < 32:
                    T.mbarrier_wait_parity(landed, turn % 2)
                    if is_scaled:
                        T.tcgen05_cp_warpx4(of_a, a_scales, use_2cta=True)
                        T.tcgen05_cp_warpx4(of_b, b_scales, use_2cta=True)
                        T.tcgen05_gemm_blockscaled(
                            a,
                            b,
                            sums,
                            a_scales,
                            b_scales,
                            transpose_B=True,
                            mbar=done,
                            clear_accum=True,
                            k_start=0,
                            sf_a_granularity_k=32,
                            sf_b_granularity_k=32,
                            use_2cta=True,
                        )
                    else:
                        T.tcgen05_gemm(a, b, sums, transpose_B=True, mbar=done, clear_accum=True, use_2cta=True)
                T.mbarrier_wait_parity(done, turn % 2)
                T.copy(sums, c)
                T.copy(c, C[tile * 128, 0])
                if t == 0:
                    Owners[tile] = block
                    T.mbarrier_arrive_expect_tx(answered, 16)
                T.cluster_sync()
                if rank == 0 and t == 0:
                    T.clc_try_cancel_multicast(answer, answered)
                T.mbarrier_wait_parity(answered, turn % 2)
                if T.clc_is_canceled(answer) == 0:
                    break
                tile = T.cast(T.clc_get_first_ctaid_x(answer), "int32") + rank
            T.cluster_sync()

    return main


@pytest.mark.parametrize("is_scaled", [False, True])
def test_pairs_of_blocks_under_launch_control(is_scaled):
    a, b, exponents = (
        torch.randint(-3, 4, (TILES * 256, 128)),
        torch.randint(-3, 4, (128, 128)),
        torch.randint(-2, 3, (TILES * 256 + 128, 4)),
    )
    given = a.half(), b.half()
    if is_scaled:
        codes, scales = (
            torch.randint(256, (TILES * 256, 64), dtype=torch.uint8),
            exponents.exp2().repeat_interleave(32, 1),
        )
        given = codes.view(torch.float4_e2m1fn_x2), b.to(torch.float8_e4m3fn)
        a, b = E2M1[nibbles(codes)] * scales[:-128], b * scales[-128:]
    words = (exponents + 127).to(torch.uint8).view(torch.uint32).view(-1, 128)
    outputs = unset((TILES * 256, 128), torch.float32), unset((2 * TILES,), torch.int32)
    *_, c, owners = run(pairs(is_scaled), TARGET, *given, words, *outputs)
    assert torch.equal(c.double(), a.double() @ b.double().T)
    assert owners.tolist() == [0, 1] * 4 + [8, 9] * 2


@pytest.mark.exhaustive
def test_check_follows_pairs_of_blocks():
    intact, without = checked_without(pairs(is_scaled=True), r"\.wait\(|tcgen05_cp", TARGET)
    assert not intact.faults
    assert len(without) == 5
    assert all(report.faults for report in without.values())


CELLS = {
    "32dp32bNx<4, false>": [
        [(0, 0), (0, 1), (0, 2), (0, 3)],
        [(1, 0), (1, 1), (1, 2), (1, 3)],
        [(30, 0), (30, 1), (30, 2), (30, 3)],
    ],
    "16dp64bNx<4, false>": [
        [(0, 0), (0, 2), (0, 4), (0, 6)],
        [(8, 0), (8, 2), (8, 4), (8, 6)],
        [(7, 1), (7, 3), (7, 5), (7, 7)],
    ],
    "16dp128bNx<2, false>": [
        [(0, 0), (8, 0), (0, 4), (8, 4)],
        [(0, 1), (8, 1), (0, 5), (8, 5)],
        [(7, 2), (15, 2), (7, 6), (15, 6)],
    ],
    "16dp256bNx<1, false>": [
        [(0, 0), (0, 1), (8, 0), (8, 1)],
        [(0, 2), (0, 3), (8, 2), (8, 3)],
        [(7, 4), (7, 5), (15, 4), (15, 5)],
    ],
    "32dp128bNx<1, false>": [
        [(0, 0), (8, 0), (16, 0), (24, 0)],
        [(0, 1), (8, 1), (16, 1), (24, 1)],
        [(7, 2), (15, 2), (23, 2), (31, 2)],
    ],
}
"""The lane and the column of each register of threads 0, 1 and 30."""


def test_the_shapes_of_tensor_memorys_moves():
    @T.prim_func
    def main(Y: T.Tensor((len(CELLS) + 2, 128, 4), "int32")):
        with T.Kernel(1, threads=128):
            t, held, tmem = T.get_thread_binding(), T.alloc_local((8,), "int32"), T.alloc_tmem((128, 32), "int32")
            whole = T.alloc_fragment((128, 32), "int32")
            T.annotate_layout({tmem: T.Layout((128, 32), lambda i, j: [i, j])})
            for i, j in T.Parallel(128, 32):
                whole[i, j] = i * 256 + j
            T.copy(whole, tmem)
            for row, name in enumerate(
                [*(f"ld_{shape}" for shape in CELLS), "ld_32dp32bNx<4, true>", "st_16dp256bNx<1, true>"]
            ):
                T.call_extern("handle", f"tl::tcgen05_{name}", tmem[0, 0], 0, T.access_ptr(held, "rw"))
                if name.startswith("st"):
                    T.call_extern(
                        "handle", "tl::tcgen05_ld_16dp256bNx<1, true>", tmem[0, 0], 0, T.access_ptr(held, "w")
                    )
                for i in T.serial(4):
                    Y[row, t, i] = held[i]

    (y,) = run(main, TARGET, unset((len(CELLS) + 2, 128, 4), torch.int32))
    for got, cells in zip(y, CELLS.values(), strict=False):
        assert got[[64, 65, 94]].tolist() == [[(64 + lane) * 256 + column for lane, column in each] for each in cells]
    assert torch.equal(y[-2].view(torch.int16), torch.arange(128)[:, None] * 256 + torch.arange(8))
    assert torch.equal(y[-1], y[-2])


def test_four_rows_by_tma():
    @T.prim_func
    def main(X: T.Tensor((16, 128), "float16"), Rows: T.Tensor((2, 4), "int32"), Y: T.Tensor((16, 128), "float16")):
        T.annotate_pass_configs({"tl.disable_thread_storage_sync": True})
        with T.Kernel(1, threads=128):
            tile, landed = T.alloc_shared((4, 64), "float16"), T.alloc_barrier(1)
            if T.shuffle_elect(128):
                T.mbarrier_arrive_expect_tx(landed, 4 * 64 * 2)
                T.tma_gather4(X, tile, 64, [Rows[0, i] for i in (0, 1, 2, 3)], barrier=landed)
                T.mbarrier_wait_parity(landed, 0)
                T.tma_scatter4(tile, Y, 0, [Rows[1, i] for i in (0, 1, 2, 3)])
                T.tma_store_arrive()
                T.tma_store_wait()

    x, rows = torch.randn(16, 128).half(), torch.tensor([[9, 2, 16, 2], [5, 15, 0, 99]], dtype=torch.int32)
    *_, y = run(main, TARGET, x, rows, torch.ones_like(x))
    expected = torch.ones_like(x)
    expected[[5, 15, 0], :64] = torch.stack([x[9, 64:], x[2, 64:], torch.zeros(64)]).half()
    assert torch.equal(y, expected)
