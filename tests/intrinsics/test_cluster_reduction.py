"""Run-time widths and `ClusterReduction` in users' kernels. Inputs are small whole numbers, so results are exact."""

import pytest
import tilelang.language as T
import torch
from cases import sampled, skip_unless_runs
from split_k import split_k

import tl_ext
from tl_ext.intrinsics import ClusterReduction, WarpEmitter, WarpgroupEmitter

BF16, TARGET = "bfloat16", "sm_90a"
N, K = 136, 1000


def operands(m, n, k, device="cpu", dtype=torch.bfloat16):
    return [torch.randint(-2, 3, (rows, k), device=device).to(dtype) for rows in (m, n)]


def assert_example_is_right(run, device):
    for m in (1, 8, 9, 20, 32, 33, 75):
        x, w = operands(m, N, K, device)
        run(x, w, y := torch.full((m, N), torch.nan, device=device).bfloat16())
        assert torch.equal(y, (x.double() @ w.double().T).bfloat16())


RANKS = 1, 2, 3, 8


@pytest.mark.parametrize("ranks", sampled([(each,) for each in RANKS], [(2,)]))
def test_the_example_emulated(ranks):
    assert_example_is_right(tl_ext.compile(split_k(N, K, ranks)).emulate, "cpu")


@pytest.mark.cuda
@pytest.mark.parametrize("ranks", RANKS)
def test_the_example_on_a_gpu(ranks):
    skip_unless_runs(TARGET)
    assert_example_is_right(tl_ext.compile(split_k(N, K, ranks)), "cuda")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("ranks", "m"), [(3, 43), (8, 5)])
def test_the_example_has_no_faults(ranks, m):
    tl_ext.assert_no_faults(split_k(N, K, ranks), inputs={"M": m})


def make(dtype=BF16, accum="float32", **changes):
    options = {"tile": (32, 64, 128), "warps": (1, 4), "swap_operands": True, "target": TARGET}
    return WarpgroupEmitter(dtype, accum, **options | changes)


def program(body, emitter=None, cluster=2, waits=True):
    """Each of a cluster's blocks has loaded its half of K, when `body(emitter, x, w, acc, Y, m)` takes over."""
    emitter = emitter or make()
    dtype, rows = emitter.instruction.dtype.storage, emitter.tile[0]

    @T.prim_func
    def main(
        X: T.Tensor((rows, 256), dtype), W: T.Tensor((64, 256), dtype), Y: T.Tensor((rows, 64), "float32"), m: T.int32
    ):
        with T.ClusterKernel(2, threads=emitter.threads, cluster_dims=cluster) as rank:
            x, w, acc = T.alloc_shared((rows, 128), dtype), T.alloc_shared((64, 128), dtype), emitter.alloc_acc()
            if waits:
                T.pdl_sync()
            T.copy(X[0, rank * 128], x)
            T.copy(W[0, rank * 128], w)
            T.clear(acc)
            body(emitter, x, w, acc, Y, m)

    return main


@T.macro
def with_scratch_of_its_own(e, x, w, acc, Y, m):
    """TileLang lays it over the tiles, and the output's staging over it. `m` may pass the tile."""
    reduction = ClusterReduction(e, 2)
    for narrow in e.at_width(m, among=[16, 32]):
        narrow.mma(x, w, acc)
        narrow.wait(acc)
    first, rows = reduction.reduce(acc, T.alloc_shared((2048,), "float32"), T.ceildiv(m, 8) * 8)
    e.stmatrix(acc, Y[first, 0], rows=rows)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.exhaustive), pytest.param("cuda", marks=pytest.mark.cuda)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_only_the_rows_asked_for_are_stored(device, dtype):
    if device == "cuda":
        skip_unless_runs(TARGET)
    kernel, (x, w) = (
        tl_ext.compile(main := program(with_scratch_of_its_own, make(dtype))),
        operands(32, 64, 256, device, dtype),
    )
    for m in (0, 8, 24, 1000):
        (kernel if device == "cuda" else kernel.emulate)(x, w, y := torch.full((32, 64), torch.nan, device=device), m)
        assert torch.equal(y[:m], x[:m].float() @ w.float().T)
        assert y[m:].isnan().all()
    if device == "cpu":
        tl_ext.assert_no_faults(main, inputs={"m": 32})


@T.macro
def in_groups_of_16(e, x, w, acc, Y, m):
    reduction = ClusterReduction(e, 2)
    e.mma(x, w, acc)
    e.wait(acc)
    first, rows = reduction.reduce(acc, T.alloc_shared((4096,), "float32"), T.ceildiv(m, 16) * 16)
    e.stmatrix(acc, Y[first, 0], rows=rows)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_with_a_as_the_first_operand(device):
    if device == "cuda":
        skip_unless_runs(TARGET)
    emitter = make(tile=(64, 64, 128), warps=(4, 1), swap_operands=False)
    kernel, (x, w) = tl_ext.compile(main := program(in_groups_of_16, emitter)), operands(64, 64, 256, device)
    if device == "cpu":
        tl_ext.assert_no_faults(main, inputs={"m": 64})
    for m in (0, 16, 48, 1000):
        (kernel if device == "cuda" else kernel.emulate)(x, w, y := torch.full((64, 64), torch.nan, device=device), m)
        assert torch.equal(y[:m], x[:m].float() @ w.float().T)
        assert y[m:].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.exhaustive)], ids=str)
@pytest.mark.parametrize(
    ("kind", "target", "options"),
    sampled(
        STORING := [
            (WarpEmitter, "gfx942", {"warps": (2, 2)}),
            (WarpEmitter, "gfx1100", {"warps": (2, 2)}),
            (WarpEmitter, "sm_80", {"warps": (2, 2)}),
            (WarpgroupEmitter, TARGET, {"warps": (4, 2)}),
            (WarpgroupEmitter, TARGET, {"warps": (2, 4), "swap_operands": True}),
        ],
        STORING[:1],
    ),
)
def test_any_emitter_stores_only_the_rows_asked_for(kind, target, options, dtype):
    emitter = kind(BF16, "float32", tile=(128, 64, 32), target=target, **options)

    @T.prim_func
    def main(Y: T.Tensor((120, 64), dtype), rows: T.int32):
        with T.Kernel(1, threads=emitter.threads):
            acc = emitter.alloc_acc()
            T.clear(acc)
            emitter.stmatrix(acc, Y[0, 0], epilogue=lambda value, row, col: value + row - col, rows=rows)

    kernel, expected = tl_ext.compile(main), torch.arange(120)[:, None] - torch.arange(64)
    for rows in 0, 1, 7, 8, 9, 16, 47, 64, 65, 119, 120, 125, 2**31 - 1:
        kernel.emulate(y := torch.full((120, 64), torch.nan, dtype=dtype), rows)
        assert torch.equal(y[:rows], expected[:rows].to(dtype))
        assert y[rows:].isnan().all()


@T.macro
def made_by_one_warp(e, x, w, acc, Y, m):
    if T.get_thread_binding() < 32:
        ClusterReduction(e, 2)


@T.macro
def in_a_loop(e, x, w, acc, Y, m):
    reduction = ClusterReduction(e, 2)
    for _ in T.serial(m):
        reduction.reduce(acc, w)


def twice(e, x, w, acc, Y, m):
    reduction = ClusterReduction(e, 2)
    reduction.reduce(acc, w)
    reduction.reduce(acc, w)


@T.macro
def waited_for_outside(e, x, w, acc, Y, m):
    for narrow in e.at_width(m):
        narrow.mma(x, w, acc)
    e.wait(acc)


def reducing(scratch=None, rows=lambda m: None, ranks=lambda m: 2):
    def body(e, x, w, acc, Y, m):
        buffer = w if scratch is None else T.alloc_shared((scratch,), "uint8")
        ClusterReduction(e, ranks(m)).reduce(acc, buffer, rows(m))

    return body


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        (reducing(ranks=lambda m: 4), {}, "cluster_dims, 2, not 4"),
        (reducing(ranks=lambda m: 1), {}, "cluster_dims, 2, not 1"),
        (reducing(ranks=lambda m: m), {}, "cluster_dims, 2, not m"),
        (reducing(), {"cluster": 1}, "cluster_dims, 1, not 2"),
        (reducing(ranks=lambda m: 9), {}, "from 1 to 8"),
        (reducing(8176), {}, "need 8192 bytes"),
        (reducing(4096, lambda m: m * 8), {}, "up to 32 rows on 2 ranks need 8192 bytes"),
        (reducing(rows=lambda m: 12), {}, "multiple of 8"),
        (reducing(rows=lambda m: m), {}, "multiple of 8"),
        (reducing(), {"emitter": make("float16", "float16")}, "32-bit sums"),
        (reducing(), {"emitter": make(tile=(128, 64, 128), warps=(4, 1), swap_operands=False)}, "M / 16"),
        (reducing(), {"waits": False}, "T.pdl_sync"),
        (made_by_one_warp, {}, "every thread"),
        (in_a_loop, {}, "serves once"),
        (twice, {}, "serves once"),
        (waited_for_outside, {"emitter": make("e4m3")}, "in each branch"),
        (lambda e, x, w, acc, Y, m: list(e.at_width(m, [12])), {}, r"widths \[8, 16, 24, 32\]"),
        (lambda e, x, w, acc, Y, m: list(e.at_width(m, [8, 16])), {}, "may pass 16"),
        (lambda e, x, w, acc, Y, m: e.stmatrix(acc, x[:, :64], rows=8), {}, "a global tile"),
        (lambda e, x, w, acc, Y, m: e.epilogue(2, 24), {}, "power of two"),
    ],
)
def test_misuse_is_refused(body, options, message):
    with pytest.raises(ValueError, match=message):
        tl_ext.compile(program(body, **options))


def test_arguments_of_the_wrong_kind_are_refused():
    with pytest.raises(TypeError, match="whole shared buffer"):
        program(lambda e, x, w, acc, Y, m: ClusterReduction(e, 2).reduce(acc, Y))
    with pytest.raises(TypeError, match="alloc_acc"):
        program(lambda e, x, w, acc, Y, m: ClusterReduction(e, 2).reduce(x, w))
    with pytest.raises(TypeError, match="WarpgroupEmitter"):
        ClusterReduction(WarpEmitter(BF16, "float32", tile=(32, 64, 32), warps=(1, 4), target=TARGET), 2)


def test_a_bound_on_the_rows_lets_scratch_be_smaller():
    assert "store_remote" in program(reducing(4096, lambda m: T.min(m, 2) * 8)).script()


def test_only_a_swapped_emitter_with_k_contiguous_has_several_widths():
    assert make("int8", "int32", tile=(64, 64, 128)).widths == [8, 16, 24, 32, 48, 64]
    assert make(a_transposed=True).widths == [32]
    assert make(tile=(64, 64, 64), warps=(4, 1), swap_operands=False).widths == [64]
