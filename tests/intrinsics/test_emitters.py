"""What the emitters generate and refuse. No GPU needed."""

import re

import pytest
import tilelang.language as T
from cases import one_in
from user_kernels import F16, KERNELS, emitter_for, multiply

import tl_ext
from tl_ext.intrinsics import WarpEmitter, WarpgroupEmitter


def source(name, kind):
    return tl_ext.compile(KERNELS[name](kind, "sm_90a"), "sm_90a").get_kernel_source()


@pytest.mark.parametrize("kind", one_in(2, ["warp", "warpgroup"]))
def test_loops_over_the_accumulator_survive_a_pipeline_on_hopper(kind):
    """If TileLang adds a producer warpgroup, it drops them."""
    text = source("as a fragment", kind)
    assert "__launch_bounds__(128" in text
    assert re.search(r"\(acc \+ .*= make_float4\(broadcast", text)
    assert "*)(C + " in text


@pytest.mark.exhaustive
def test_a_pipeline_refills_no_tile_while_wgmma_reads_it():
    loop = source("by position", "warpgroup").split("for (int k = 0")[1]
    assert loop.index("warpgroup_wait<0>") < loop.index("cp_async_gs")


@pytest.mark.parametrize(
    ("emitter", "options", "message"),
    [
        (WarpEmitter, {"tile": (48, 64, 32)}, "M must be a multiple of 32"),
        (WarpEmitter, {"tile": (64, 64, 16), "k_pack": 2}, "K must be a multiple of 32"),
        (WarpEmitter, {"tile": (64, 64, 16), "b_preshuffle": True}, "a preshuffled block's width"),
        (WarpEmitter, {"tile": (256, 256, 32)}, "its accumulator needs 512"),
        (WarpEmitter, {"tile": (128, 64, 32), "warps": (8, 8)}, "at most 1024 threads"),
        (WarpEmitter, {"instruction": "m8n8k4"}, "use mma.sync.m16n8k16"),
        (WarpEmitter, {"b_g2l_load": True}, "needs b_preshuffle"),
        (WarpgroupEmitter, {}, "make a warpgroup"),
        (WarpgroupEmitter, {"warps": (4, 1), "target": "sm_80"}, "targets that have one: sm_90a"),
    ],
)
def test_a_tile_that_cannot_be_covered_is_refused(emitter, options, message):
    with pytest.raises(ValueError, match=message):
        emitter(F16, "float32", **{"tile": (64, 64, 32), "warps": (2, 2), "target": "sm_90a", **options})


def test_wgmma_refuses_a_transposed_8_bit_operand():
    with pytest.raises(ValueError, match="use WarpEmitter"):
        WarpgroupEmitter("int8", "int32", tile=(64, 64, 32), warps=(4, 1), target="sm_90a", a_transposed=True)


def trace(kind, body, threads=128):
    emitter = emitter_for(kind, "sm_90a")

    @T.prim_func
    def main(C: T.Tensor((64, 64), F16)):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_shared((64, 32), F16)
            body(emitter, tile, emitter.alloc_acc(), C)

    return main


def square(emitter, tile, acc, C):
    multiply(emitter, tile, tile, acc)


@T.macro
def after_a_producer(emitter, tile, acc, C):
    group = T.get_thread_binding() // 128
    if group == 0:
        C[0, 0] = 0
    else:
        multiply(emitter, tile, tile, acc)


@T.macro
def before_a_producer(emitter, tile, acc, C):
    with T.ws(0):
        multiply(emitter, tile, tile, acc)


@pytest.mark.parametrize("kind", ["warp", "warpgroup"])
def test_only_the_blocks_first_threads_may_call(kind):
    assert "mma" in trace(kind, before_a_producer, threads=256).script()
    for body, threads, here in [(square, 256, "0 to 255"), (square, 64, "0 to 63"), (after_a_producer, 256, "128 to")]:
        with pytest.raises(ValueError, match=f"first 128 threads, and threads {here}"):
            trace(kind, body, threads)


def load(e, tile, step=0):
    e.ldmatrix_a(e.alloc_a(), tile, step)


def linear_then_mma(e, tile, acc, C):
    T.annotate_layout({tile: T.Layout((64, 32), lambda i, j: [i, j])})
    e.mma(tile, tile, acc)


@pytest.mark.parametrize(
    ("kind", "body", "error", "message"),
    [
        ("warp", lambda e, t, acc, C: load(e, T.alloc_shared((64, 64), F16)), ValueError, r"shape \(64, 32\)"),
        ("warp", lambda e, t, acc, C: load(e, T.alloc_shared((64, 32), "bfloat16")), TypeError, "must be float16"),
        ("warp", lambda e, t, acc, C: load(e, t[8, 0]), ValueError, "does not fit"),
        ("warp", lambda e, t, acc, C: load(e, t, step=2), ValueError, "no step 2"),
        ("warp", lambda e, t, acc, C: e.mma(acc, t, acc), ValueError, "shared or global memory"),
        ("warp", lambda e, t, acc, C: e.stmatrix(e.alloc_a(), C), ValueError, "alloc_acc"),
        ("warp", lambda e, t, acc, C: e.stmatrix(acc, C, epilogue=lambda a, b: a), TypeError, r"of \(value\)"),
        ("warp", lambda e, t, acc, C: e.stmatrix(acc, C, epilogue=lambda a: None), TypeError, "must return"),
        ("warp", lambda e, t, acc, C: e.swizzle_a(C), TypeError, "shared buffer"),
        ("warpgroup", lambda e, t, acc, C: e.mma(C[0, 0], t, acc), ValueError, "from shared memory"),
        ("warpgroup", lambda e, t, acc, C: e.mma(T.alloc_shared((72, 32), F16)[4, 0], t, acc), ValueError, "start at"),
        ("warp", lambda e, t, acc, C: e.stmatrix(acc, C[-8, 0]), ValueError, "must start inside"),
        ("warpgroup", lambda e, t, acc, C: e.mma(T.alloc_shared((64, 32), F16, "shared"), t, acc), ValueError, "scope"),
        ("warpgroup", linear_then_mma, ValueError, "needs the layout of swizzle_a"),
    ],
)
def test_a_wrong_argument_is_refused(kind, body, error, message):
    with pytest.raises(error, match=message):
        trace(kind, body)
