"""TileLoader."""

import pytest
import tilelang.language as T
import torch
from cases import one_in, skip_unless_runs, with_gpu_marks

import tl_ext
from tl_ext.intrinsics import TileLoader, TmemEmitter, WarpEmitter, WarpgroupEmitter


def as_given(b, target, flags):
    if flags.get("b_preshuffle"):
        return tl_ext.shuffle_weight(b, is_transpose=True, target=target)
    return b if flags.get("b_transposed", True) else b.T.contiguous()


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
    b_shape = tuple(as_given(torch.empty(60, depth, dtype=torch.float16), target, flags).shape)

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
    ("sm_90a", WarpgroupEmitter, 2, 328, {"b_preshuffle": True}),
    ("sm_90a", WarpgroupEmitter, 3, 203, {"b_preshuffle": True}),
    ("sm_100a", TmemEmitter, 2, 328, {"b_preshuffle": True}),
    ("sm_80", WarpEmitter, 2, 328, {"b_preshuffle": True}),
    ("gfx942", WarpEmitter, 2, 330, {"b_preshuffle": True}),
]


def assert_loaded(run, device, target, depth, flags):
    a, b = (torch.randint(-2, 3, (rows, depth), device=device).half() for rows in (100, 60))
    run(a, as_given(b, target, flags), c := torch.full((100, 60), torch.nan, device=device))
    assert torch.equal(c.double(), a.double() @ b.double().T)


@pytest.mark.parametrize(("target", "kind", "stages", "depth", "flags"), one_in(9, LOADS), ids=str)
def test_a_loader(target, kind, stages, depth, flags):
    program = loaded_matmul(kind, target, stages, depth, flags)
    assert_loaded(tl_ext.compile(program).emulate, "cpu", target, depth, flags)
    tl_ext.assert_no_faults(program)


@pytest.mark.parametrize(
    ("target", "kind", "stages", "depth", "flags"),
    with_gpu_marks(one_in(5, LOADS)),
    ids=str,
)
def test_a_loader_on_a_gpu(target, kind, stages, depth, flags):
    skip_unless_runs(target)
    assert_loaded(tl_ext.compile(loaded_matmul(kind, target, stages, depth, flags)), "cuda", target, depth, flags)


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
    assert_loaded(tl_ext.compile(counted_down(target, 4)).emulate, "cpu", target, 128, {})
    with pytest.raises(RuntimeError, match=r"deadlock|assertion fails"):
        assert_loaded(tl_ext.compile(counted_down(target, 5)).emulate, "cpu", target, 128, {})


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
