"""wgmma with an operand in registers, swapped operands, and a warp's own accumulator."""

from itertools import product

import pytest
import tilelang.language as T
import torch
from calls import poisoned
from cases import one_in, sampled, skip_unless_runs

import tl_ext
from tl_ext.bench.reference import compare
from tl_ext.intrinsics import TmemEmitter, WarpEmitter, WarpgroupEmitter
from tl_ext.intrinsics.isa import as_dtype

M, N, K = 200, 264, 320


def matmul(dtype, tile, warps, swap=False, in_registers=True, wait=True, **options):
    dtype, accum, (m, n, k) = as_dtype(dtype), "int32" if dtype == "int8" else "float32", tile
    emitter = WarpgroupEmitter(dtype, accum, tile=tile, warps=warps, target="sm_90a", swap_operands=swap, **options)
    a_transposed, b_transposed = options.get("a_transposed", False), options.get("b_transposed", True)
    a_shape, b_shape = (K, M) if a_transposed else (M, K), (N, K) if b_transposed else (K, N)
    b_shape = emitter.b.order.shape(N, K) if emitter.b.order else b_shape

    @T.prim_func
    def main(A: T.Tensor(a_shape, dtype.storage), B: T.Tensor(b_shape, dtype.storage), C: T.Tensor((M, N), accum)):
        with T.Kernel(T.ceildiv(M, m), T.ceildiv(N, n), threads=emitter.threads) as (row, col):
            a_tile, b_tile = T.alloc_shared(emitter.a_shape, A.dtype), T.alloc_shared(emitter.b_shape, B.dtype)
            T.annotate_layout({a_tile: emitter.swizzle_a(a_tile), b_tile: emitter.swizzle_b(b_tile)})
            acc = emitter.alloc_acc()
            T.clear(acc)
            for i in T.Pipelined(T.ceildiv(K, k), num_stages=2):
                T.copy(A[emitter.a.corner(row, i)], a_tile)
                T.copy(B[emitter.b.corner(col, i)], b_tile)
                for step in T.unroll(emitter.k_steps if in_registers else 1):
                    if not in_registers:
                        emitter.mma(a_tile, b_tile, acc)
                    elif swap:
                        b = emitter.alloc_b()
                        emitter.ldmatrix_b(b, b_tile, step)
                        emitter.mma(a_tile, b, acc, step=step)
                    else:
                        a = emitter.alloc_a()
                        emitter.ldmatrix_a(a, a_tile, step)
                        emitter.mma(a, b_tile, acc, step=step)
                    if wait:
                        emitter.wait(acc)
            emitter.stmatrix(acc, C[row * m, col * n])

    return main


CASES = {
    "bf16": {"dtype": "bf16", "tile": (256, 64, 64), "warps": (8, 1), "k_pack": 2},
    "swapped": {"dtype": "fp16", "tile": (24, 128, 64), "warps": (1, 4), "swap": True, "k_pack": 4},
    "swapped and shared": {
        "dtype": "bf16",
        "tile": (48, 128, 64),
        "warps": (2, 8),
        "swap": True,
        "in_registers": False,
    },
    "swapped and promoted": {
        "dtype": "e4m3",
        "tile": (40, 256, 128),
        "warps": (1, 8),
        "swap": True,
        "in_registers": False,
    },
    "swapped and transposed": {
        "dtype": "fp16",
        "tile": (64, 64, 32),
        "warps": (1, 4),
        "swap": True,
        "a_transposed": True,
    },
    "preshuffled": {"dtype": "bf16", "tile": (32, 128, 64), "warps": (1, 4), "swap": True, "b_preshuffle": True},
    "two instructions wide": {"dtype": "fp16", "tile": (64, 320, 32), "warps": (4, 1)},
    "transposed": {
        "dtype": "fp16",
        "tile": (64, 128, 32),
        "warps": (4, 2),
        "a_transposed": True,
        "b_transposed": False,
    },
    "int8": {"dtype": "int8", "tile": (128, 64, 64), "warps": (4, 1)},
    "tf32": {"dtype": "tf32", "tile": (64, 64, 32), "warps": (4, 1), "k_pack": 2},
    "fp8": {"dtype": "e4m3", "tile": (64, 64, 64), "warps": (4, 1), "fast_accum": True},
}
CASES["preshuffled and shared"] = CASES["preshuffled"] | {"in_registers": False}


def assert_right(options, run, device):
    dtype = as_dtype(options["dtype"])
    a, b = (torch.randint(-2, 3, (rows, K), device=device).to(getattr(torch, dtype.storage)) for rows in (M, N))
    c = poisoned(M, N, dtype=torch.int32 if dtype.name == "int8" else torch.float32).to(device)
    given = a.T if options.get("a_transposed") else a, b if options.get("b_transposed", True) else b.T
    if options.get("b_preshuffle"):
        given = a, tl_ext.shuffle_weight(b, is_transpose=True, target="sm_90a")
    run(*(x.contiguous() for x in given), c)
    assert not compare(c, a, b.T, dtype, as_dtype(c.dtype), exact=True).wrong


@pytest.mark.parametrize("name", sampled(product(CASES), [("swapped",)]))
def test_emulated(name):
    assert_right(CASES[name], tl_ext.compile(matmul(**CASES[name])).emulate, "cpu")


@pytest.mark.cuda
@pytest.mark.parametrize("name", one_in(2, CASES))
def test_on_a_gpu(name):
    skip_unless_runs("sm_90a")
    assert_right(CASES[name], tl_ext.compile(matmul(**CASES[name])), "cuda")


@pytest.mark.exhaustive
def test_check_finds_nothing():
    tl_ext.assert_no_faults(matmul(**CASES["bf16"]))


def test_a_pipelined_loop_must_wait():
    with pytest.raises(ValueError, match="end each iteration with wait"):
        tl_ext.compile(matmul(**CASES["bf16"], wait=False))


def by_warps(target, dtype, out, **options):
    emitter = WarpEmitter(dtype, "float32", tile=(32, 96, 64), warps=(2, 2), target=target, **options)

    @T.prim_func
    def main(A: T.Tensor((M, K), dtype), B: T.Tensor((N, K), dtype), C: T.Tensor((M, N), out)):
        with T.Kernel(T.ceildiv(M, 32), T.ceildiv(N, 96), threads=emitter.threads) as (row, col):
            a, b, acc = emitter.alloc_a(), emitter.alloc_b(), emitter.alloc_acc(local=True)
            T.clear(acc)
            for k, step in T.grid(K // 64, emitter.k_steps):
                emitter.load(emitter.a, a, A[row * 32, k * 64], step)
                emitter.load(emitter.b, b, B[col * 96, k * 64], step)
                emitter.mma(a, b, acc, scale=lambda register: 2.0)
            emitter.stmatrix(acc, C[row * 32, col * 96])

    return main


WARPS = list(product(["sm_90a", "sm_80", "gfx942", "gfx1100"], ["float16", "float32"], ["swap_operands", "a_g2l_load"]))


@pytest.mark.parametrize(("target", "out", "option"), sampled(WARPS, WARPS[:1]))
def test_a_warp_emitters_options(target, out, option):
    a, b = (torch.randint(-2, 3, (rows, K)).half() for rows in (M, N))
    c = poisoned(M, N, dtype=getattr(torch, out))
    tl_ext.compile(by_warps(target, "float16", out, **{option: True})).emulate(a, b, c)
    assert torch.equal(c.double(), 2 * a.double() @ b.double().T)


@pytest.mark.cuda
@pytest.mark.parametrize(("target", "out", "option"), one_in(2, [case for case in WARPS if case[0].startswith("sm")]))
def test_a_warp_emitters_options_on_a_gpu(target, out, option):
    skip_unless_runs(target)
    a, b = (torch.randint(-2, 3, (rows, K), device="cuda").half() for rows in (M, N))
    c = poisoned(M, N, dtype=getattr(torch, out)).cuda()
    tl_ext.compile(by_warps(target, "float16", out, **{option: True}))(a, b, c)
    assert torch.equal(c.double(), 2 * a.double() @ b.double().T)


def traced(emitter, use):
    @T.prim_func
    def main(C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            use(T.alloc_shared(emitter.a_shape, emitter.a.dtype.storage), emitter.alloc_acc(), C)


@pytest.mark.parametrize(
    ("dtype", "use", "message"),
    [
        ("e4m3", lambda e, tile, acc: [e.alloc_acc(ping_pong=True) for _ in range(2)], "one pair of ping-pong"),
        ("fp16", lambda e, tile, acc: e.store(e.epilogue(2), acc, T.alloc_shared((64, 64), "float32")), "of 2 bytes"),
        ("fp16", lambda e, tile, acc: e.alloc_b(), "for B, pass swap_operands=True"),
        ("e4m3", lambda e, tile, acc: e.alloc_a(), "pass fast_accum=True"),
        ("fp16", lambda e, tile, acc: e.mma(tile, e.alloc_a(), acc), "for B, pass swap_operands=True"),
        ("fp16", lambda e, tile, acc: e.mma(T.alloc_local((4,), "float16"), tile, acc), "this emitter's alloc_a"),
        ("fp16", lambda e, tile, acc: e.mma(e.alloc_a(), tile, acc, step=4), "there is no step 4"),
        ("fp16", lambda e, tile, acc: e.mma(tile, tile, acc, step=1), "step is for an operand in registers"),
        ("fp16", lambda e, tile, acc: e.mma(tile, tile, acc, scale=lambda r, k: 2.0), "needs fp8 operands"),
        ("fp16", lambda e, tile, acc: e.mma(tile, e.descriptor(e.a, tile), acc), r"descriptor\(emitter.b, tile\)"),
    ],
)
def test_refusals(dtype, use, message):
    emitter = WarpgroupEmitter(dtype, "float32", tile=(64, 64, 64), warps=(4, 1), target="sm_90a")
    with pytest.raises(ValueError, match=message):
        traced(emitter, lambda tile, acc, out: use(emitter, tile, acc))


def test_stmatrix_takes_a_local_accumulator_only_from_the_emitters_threads():
    emitter = WarpEmitter("fp16", "float32", tile=(64, 64, 16), warps=(1, 1), target="sm_80")
    with pytest.raises(ValueError, match="first 32 threads"):
        traced(emitter, lambda tile, acc, out: emitter.stmatrix(emitter.alloc_acc(local=True), out))


def test_integers_are_not_scaled():
    e = WarpEmitter("int8", "int32", tile=(64, 64, 32), warps=(2, 2), target="sm_80")
    with pytest.raises(ValueError, match="needs a float accumulator"):
        traced(e, lambda tile, acc, out: e.mma(e.alloc_a(), e.alloc_b(), acc, scale=lambda register: 0.25))


def test_operands_that_cannot_swap():
    with pytest.raises(ValueError, match="cannot swap"):
        TmemEmitter("fp16", "float32", tile=(128, 128, 64), warps=(1, 4), target="sm_100a", swap_operands=True)
