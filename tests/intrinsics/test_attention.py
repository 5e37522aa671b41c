"""The attention example, and the loader that it stands on."""

import runpy
from itertools import product
from pathlib import Path

import pytest
import tilelang.language as T
import torch
from cases import one_in, sampled, skip_unless_runs, slowdowns, with_gpu_marks
from faults import checked_without

import tl_ext
from tl_ext.intrinsics import TileLoader, TmemEmitter, WarpEmitter, WarpgroupEmitter
from tl_ext.intrinsics.isa import TARGETS

attention = runpy.run_path(str(Path(__file__).parents[2] / "examples/attention.py"))["attention"]
CASES = list(product(TARGETS, [64, 128], [True, False]))
USUAL = [("sm_80", 64, True), ("sm_90a", 128, True), ("sm_90a", 64, False), ("gfx942", 128, False)]


def dtype_of(dim, causal):
    return "bfloat16" if (dim == 64) != causal else "float16"


def kernel_for(target, dim, causal):
    """One for any batch and length."""
    return attention(T.dynamic("batch"), 4, 2, T.dynamic("length"), dim, causal, dtype_of(dim, causal), target)


def assert_attention(run, device, dim, causal, batch, length):
    """Some rows' largest score comes late, and some rows are nearly flat."""
    dtype = getattr(torch, dtype_of(dim, causal))
    q, k, v = (torch.randn(batch, heads, length, dim, device=device) for heads in (4, 2, 2))
    q, k, v = (each.to(dtype) for each in (q * 2 ** (5 * torch.rand_like(q[..., :1]) - 3), k, v))
    run(q, k, v, out := torch.full_like(q, torch.nan))
    q, k, v = q.double(), k.double().repeat_interleave(2, 1), v.double().repeat_interleave(2, 1)
    scores, sizes = q @ k.mT / dim**0.5, q.abs() @ k.abs().mT / dim**0.5
    if causal:
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    weights, limits = scores.softmax(-1), torch.finfo(dtype)
    # A score's error counts in its weight and in the total. Each weight is rounded to the dtype, as is the result.
    share = 2 * (dim + 4) * 2**-23 * sizes.amax(-1, keepdim=True) + (length + 8) * 2**-22 + limits.eps
    least = limits.smallest_normal * limits.eps * (1 + v.abs().sum(-2, keepdim=True))
    assert ((out.double() - weights @ v).abs() <= share * (weights @ v.abs()) + least).all()


@pytest.mark.parametrize(("target", "dim", "causal"), sampled(CASES, USUAL))
def test_emulated(target, dim, causal):
    kernel = tl_ext.compile(kernel_for(target, dim, causal))
    for batch, length in [(2, 1), (1, 128), (1, 403)]:
        assert_attention(kernel.emulate, "cpu", dim, causal, batch, length)


@pytest.mark.parametrize(("target", "dim", "causal"), with_gpu_marks(sampled(CASES, USUAL)))
def test_on_a_gpu(target, dim, causal):
    skip_unless_runs(target)
    kernel = tl_ext.compile(kernel_for(target, dim, causal))
    for batch, length in [(2, 1), (3, 79), (1, 128), (2, 129), (40, 641), (1, 3001)]:
        assert_attention(kernel, "cuda", dim, causal, batch, length)


@pytest.mark.parametrize(("target", "dim", "causal"), sampled(CASES, [("gfx942", 64, True)]))
def test_check_is_clean_and_nothing_spills(target, dim, causal):
    program = attention(1, 2, 1, 403, dim, causal, target=target)
    tl_ext.assert_no_faults(program, strict=True)
    assert slowdowns(tl_ext.compile(program)._build) == []  # noqa: SLF001


@pytest.mark.exhaustive
def test_on_hopper_it_needs_each_wait_for_a_tile_a_turn_or_a_product():
    program = attention(1, 1, 1, 640, 128, False, target="sm_90a")
    intact, others = checked_without(program, r"\]\.(wait|arrive)|warpgroup_wait|_partial|named_barrier")
    assert intact.findings == []
    assert len(others) > 20
    assert [intact.source.split("\n")[line - 1] for line, report in others.items() if not report.faults] == []


def test_heads_must_share_out():
    with pytest.raises(ValueError, match="kv_heads must divide heads"):
        attention(heads=6, kv_heads=4, target="sm_80")


def loaded_matmul(kind, target, stages, depth, flags):
    """With TileLang's own barriers and reuse of shared memory."""
    emitter = kind(
        "float16",
        "float32",
        tile=(128, 64, 64),
        warps=(8, 1) if kind is WarpgroupEmitter else (4, 1),
        target=target,
        **flags,
    )
    b_shape = (60, depth) if flags.get("b_transposed", True) else (depth, 60)

    @T.prim_func
    def main(A: T.Tensor((100, depth), "float16"), B: T.Tensor(b_shape, "float16"), C: T.Tensor((100, 60), "float32")):
        with T.Kernel(1, threads=emitter.threads):
            count, acc = T.ceildiv(depth, 64), emitter.alloc_acc()
            for k in T.serial(1):  # The lambdas below take this name again.
                T.evaluate(k)
            a = TileLoader(emitter, emitter.a, lambda k: A[0, k * 64], count, stages)
            b = TileLoader(emitter, emitter.b, lambda k: B[emitter.b.corner(0, k)], count, stages)
            for k in T.serial(count):
                emitter.mma(a.wait(), b.wait(), acc, clear=k == 0)
                emitter.wait(acc)
                a.release()
                b.release()
            emitter.stmatrix(acc, C[0, 0])

    return main


LOADS = [
    ("sm_90a", WarpgroupEmitter, 2, 328, {"b_transposed": False}),  # TMA takes A, but not B's rows of 120 bytes.
    ("sm_90a", WarpgroupEmitter, 3, 72, {}),
    ("sm_90a", WarpgroupEmitter, 1, 203, {}),
    ("sm_90a", WarpEmitter, 4, 328, {}),
    ("sm_80", WarpEmitter, 1, 328, {"b_transposed": False}),
    ("sm_80", WarpEmitter, 3, 331, {}),
    ("sm_100a", TmemEmitter, 2, 328, {}),
    ("gfx942", WarpEmitter, 2, 330, {}),
    ("gfx1201", WarpEmitter, 1, 203, {}),
]


def assert_loaded(run, device, depth, flags):
    a, b = (torch.randint(-2, 3, (rows, depth), device=device).half() for rows in (100, 60))
    run(
        a,
        b if flags.get("b_transposed", True) else b.T.contiguous(),
        c := torch.full((100, 60), torch.nan, device=device),
    )
    assert torch.equal(c.double(), a.double() @ b.double().T)


@pytest.mark.parametrize(("target", "kind", "stages", "depth", "flags"), one_in(9, LOADS), ids=str)
def test_a_loader(target, kind, stages, depth, flags):
    program = loaded_matmul(kind, target, stages, depth, flags)
    assert_loaded(tl_ext.compile(program).emulate, "cpu", depth, flags)
    tl_ext.assert_no_faults(program)


@pytest.mark.parametrize(
    ("target", "kind", "stages", "depth", "flags"),
    with_gpu_marks(one_in(5, LOADS)),
    ids=str,
)
def test_a_loader_on_a_gpu(target, kind, stages, depth, flags):
    skip_unless_runs(target)
    assert_loaded(tl_ext.compile(loaded_matmul(kind, target, stages, depth, flags)), "cuda", depth, flags)


def counted_down(target, waits, spare=0):
    """Its count is in a variable that the loop changes."""
    kind = WarpgroupEmitter if target == "sm_90a" else WarpEmitter
    emitter = kind("float16", "float32", tile=(128, 64, 32), warps=(4, 1), target=target)

    @T.prim_func
    def main(A: T.Tensor((100, 128), "float16"), B: T.Tensor((60, 128), "float16"), C: T.Tensor((100, 60), "float32")):
        with T.Kernel(1, threads=emitter.threads + spare):
            left, acc = T.alloc_var("int32", init=4), emitter.alloc_acc()
            if T.get_thread_binding() < emitter.threads:
                a = TileLoader(emitter, emitter.a, lambda k: A[0, k * 32], left)
                b = TileLoader(emitter, emitter.b, lambda k: B[0, k * 32], left)
                T.clear(acc)
                while left > 4 - waits:
                    emitter.mma(a.wait(), b.wait(), acc)
                    emitter.wait(acc)
                    a.release()
                    b.release()
                    left -= 1
                emitter.stmatrix(acc, C[0, 0])

    return main


@pytest.mark.parametrize("target", one_in(3, ["sm_80", "sm_90a", "gfx942"]))
def test_a_loader_keeps_its_count(target):
    assert_loaded(tl_ext.compile(counted_down(target, 4)).emulate, "cpu", 128, {})
    with pytest.raises(RuntimeError, match=r"deadlock|assertion fails"):
        assert_loaded(tl_ext.compile(counted_down(target, 5)).emulate, "cpu", 128, {})


def test_amd_has_no_barrier_for_some_of_the_threads():
    with pytest.raises(ValueError, match="launch threads=256"):
        counted_down("gfx942", 4, spare=64)


@T.macro
def in_a_loop(make):
    for _ in T.serial(2):
        make()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda make: make(stages=0), "at least 1"),
        (lambda make: make(operand="A"), "the emitter's a or b"),
        (lambda make: make(tile=lambda _: T.alloc_shared((64, 32), "float16")), "reads a global tensor"),
        (lambda make: make().release(), "no tile to release"),
        (lambda make: [loader := make(), loader.wait(), loader.wait()], r"release\(\) the last tile"),
        (in_a_loop, "outside the kernel's loops"),
    ],
)
def test_misuse_of_a_loader(body, message):
    emitter = WarpEmitter("float16", "float32", tile=(64, 64, 32), warps=(2, 2), target="sm_80")

    def main(A: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            usual = {"operand": emitter.a, "tile": lambda k: A[0, k * 32], "count": 2}
            body(lambda **given: TileLoader(emitter, **usual | given))

    with pytest.raises(ValueError, match=message):
        T.prim_func(main)
