"""Kernels that look right and would not be: each is refused, or made right."""

import pytest
import tilelang.language as T
import torch

import tl_ext
from tl_ext.intrinsics import MatrixCoreIntrinEmitter, TmemEmitter, WarpEmitter, WarpgroupEmitter

F16 = "float16"


def program(emitter, body, out=F16):
    @T.prim_func
    def main(A: T.Tensor((128, 64), F16), C: T.Tensor((128, 128), out)):
        with T.Kernel(1, threads=emitter.threads):
            body(emitter, A, T.alloc_shared((128, 64), F16), C)

    return main


def make(kind, target):
    return kind(F16, "float32", tile=(128, 128, 64), warps=(4, 1), target=target)


@pytest.mark.parametrize(
    ("kind", "target", "pending"), [(WarpgroupEmitter, "sm_90a", 1), (TmemEmitter, "sm_100a", None)]
)
def test_a_pipeline_that_would_refill_a_tile_in_use(kind, target, pending):
    @T.macro
    def body(e, A, tile, C):
        acc = e.alloc_acc()
        for k in T.Pipelined(4, num_stages=2):
            T.copy(A, tile)
            e.mma(tile, tile, acc, clear=k == 0)
            if pending:
                e.wait(acc, pending)
        e.wait(acc)

    with pytest.raises(ValueError, match="end each iteration with wait"):
        tl_ext.compile(program(make(kind, target), body))


def test_tensor_memory_is_neither_allocated_in_a_loop_nor_cleared():
    @T.macro
    def in_a_loop(e, A, tile, C):
        for _ in T.serial(2):
            e.alloc_acc()

    @T.macro
    def cleared(e, A, tile, C):
        T.clear(e.alloc_acc())

    for body in (in_a_loop, cleared):
        with pytest.raises(ValueError, match=r"mma\(clear=...\)"):
            tl_ext.compile(program(make(TmemEmitter, "sm_100a"), body))


@pytest.mark.parametrize(("target", "out"), [("gfx942", "float8_e4m3fn"), ("gfx950", "float8_e5m2fnuz")])
def test_the_other_fp8_format(target, out):
    with pytest.raises(ValueError, match=f"{target} has no {out}; it has"):
        tl_ext.compile(program(make(WarpEmitter, target), lambda e, A, tile, C: e.stmatrix(e.alloc_acc(), C), out))


def test_a_slice_too_small_for_the_adapter():
    e = MatrixCoreIntrinEmitter(F16, F16, "float32", warp_row_tiles=32, warp_col_tiles=32)
    with pytest.raises(ValueError, match="does not hold"):
        program(e, lambda e, A, tile, C: e.stmatrix(T.alloc_local(16, "float32"), C[0:16, 0:16]))


@pytest.mark.parametrize(
    "layout",
    [lambda i, j: [i, j // 8, j % 2, j % 8 // 2], lambda i, j: [j, i], lambda i, j: [i * 68 + j]],
    ids=["interleaved", "by columns", "padded"],
)
def test_a_layout_that_splits_vectors(layout):
    @T.macro
    def body(e, A, tile, C):
        T.annotate_layout({tile: T.Layout((128, 64), layout)})
        a, b, acc = e.alloc_a(), e.alloc_b(), e.alloc_acc()
        T.clear(acc)
        T.copy(A, tile)
        for step in T.serial(e.k_steps):
            e.ldmatrix_a(a, tile, step)
            e.ldmatrix_b(b, tile, step)
            e.mma(a, b, acc)
        e.stmatrix(acc, C)

    a, c = torch.randint(-2, 3, (128, 64)).half(), torch.full((128, 128), torch.nan).half()
    tl_ext.compile(program(make(WarpEmitter, "sm_80"), body)).emulate(a, c)
    assert torch.equal(c, a @ a.T)


def test_a_layout_that_comes_after_ldmatrix_and_splits_its_rows():
    emitter = WarpEmitter("float16", "float32", tile=(16, 8, 16), warps=(1, 1), target="sm_80")

    @T.prim_func
    def main(A: T.Tensor((16, 16), "float16")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((16, 16), "float16")
            T.copy(A, tile)
            a = emitter.alloc_a()
            emitter.ldmatrix_a(a, tile, 0)
            emitter.mma(a, emitter.alloc_b(), emitter.alloc_acc())
            T.annotate_layout({tile: T.Layout((16, 16), lambda i, j: (i, j // 8 * 8 + j % 2 * 4 + j % 8 // 2))})

    with pytest.raises(ValueError, match="tile's layout splits"):
        tl_ext.compile(main)


def test_parameters_that_share_a_declaration():
    vector = T.Tensor((32,), "float32")

    @T.prim_func
    def main(X: vector, Y: vector):
        with T.Kernel(1, threads=32):
            T.copy(X, Y)

    with pytest.raises(ValueError, match=r"call T\.Tensor for each"):
        tl_ext.compile(main, "sm_80")
