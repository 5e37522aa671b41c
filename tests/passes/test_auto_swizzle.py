import re
from collections import Counter
from itertools import product

import pytest
import tilelang.language as T
import torch
from calls import assert_product, poisoned, random
from cases import one_in, sampled
from pass_kernels import F16, F32, emitter_mma, gemm, mixed_transpose, raw_mma, transpose, vector_transpose
from tilelang import tvm

import tl_ext
from tl_ext.passes import AutoSwizzle

KERNELS = {
    "transpose fp32": lambda target: transpose(target, F32),
    "transpose fp16": lambda target: transpose(target, F16),
    "vectors fp32": lambda target: vector_transpose(target, F32),
    "vectors fp16": lambda target: vector_transpose(target, F16),
    "emitter mma": emitter_mma,
    "raw mma": raw_mma,
}
SIZES = {"float": 4, "half_t": 2, "uint2": 8, "float2": 8, "uint4": 16, "float4": 16}
# The lanes of gfx942 that a 16-byte read serves together, from AMD's Composable Kernel manual.
WIDE_READS = [[*range(a, a + 4), *range(b, b + 4)] for a, b in [(0, 20), (4, 16), (8, 28), (12, 24)]]
WIDE_READS += [[lane + 32 for lane in group] for group in WIDE_READS]


def enclosed(text):
    """Up to the bracket that closes one that was opened before."""
    depth = 0
    for at, character in enumerate(text):
        depth += (character in "([") - (character in ")]")
        if depth < 0:
            return text[:at]
    raise AssertionError(text)


def shared_accesses(source):
    """Each as its kind, its bytes, whether it writes, and its byte offset in Python. From the source's text alone."""
    lone = re.search(r"__shared__ \S+ (\w+) tile\[", source)
    for line in source[source.index("__launch_bounds__") :].splitlines():
        for found in re.finditer(r"(?:\*\((\w+)\*\)\()?(?:\(\((\w+)\*\)\w+_tile\)|\btile)(?:\[(?!\])| \+ )", line):
            vector, element = found[1], found[2] or lone[1]
            call = re.search(r"ldmatrix_x4|cp_async_gs<16>|tma_load", line)
            kind, size = (call[0], 16) if call else ("plain", SIZES[vector or element])
            writes = "cp_async" in kind or not line[: found.start()].strip()
            index = re.sub(r"\(int\)|threadIdx\.", "", enclosed(line[found.end() :]))
            yield kind, size, writes, f"({index}) * {SIZES[element]}"


def worst_conflict(source, target, row_of_threads):
    """The most words that one bank serves to lanes of one pass, in two warps and two turns of each loop."""
    lanes, worst = 64 if target == "gfx942" else 32, 0
    for kind, size, writes, offset in shared_accesses(source):
        together = 128 // max(size, 4)
        groups = [range(first, first + together) for first in range(0, lanes, together)]
        if (lanes, size, writes) == (64, 16, False):
            groups = WIDE_READS
        loops = sorted(set(re.findall(r"[a-z]\w*", offset)) - {"x", "y"})
        code = compile(offset, "offset", "eval")
        for turns, warp, group in product(
            product((0, 1), repeat=len(loops)), (0, lanes), groups * (kind != "tma_load")
        ):
            threads = [dict(zip("yx", divmod(warp + lane, row_of_threads), strict=True)) for lane in group]
            starts = [eval(code, dict(zip(loops, turns, strict=True)) | thread) for thread in threads]
            words = {(start + byte) // 4 for start in starts for byte in range(size)}
            worst = max(worst, *Counter(word % 32 for word in words).values())
    return worst


def instructions(source):
    return Counter(access[:3] for access in shared_accesses(source))


def check_results(run, program):
    *inputs, out = (
        (list(map(int, buffer.shape)), getattr(torch, str(buffer.dtype)))
        for buffer in map(program.buffer_map.get, program.params)
    )
    inputs, out = [random(*shape, dtype=dtype) for shape, dtype in inputs], poisoned(*out[0], dtype=out[1])
    run(*inputs, out)
    if len(inputs) == 1:
        assert torch.equal(out, inputs[0].T)
    else:
        assert_product(out, inputs[0], inputs[1].T)


def check_swizzled(program, target, row_of_threads=1024, left=1):
    """Gives the new source."""
    swizzle = AutoSwizzle(target=target)
    swizzled = swizzle(tvm.IRModule({"main": program}))["main"]
    before, kernel = tl_ext.compile(program, target).get_kernel_source(), tl_ext.compile(swizzled, target)
    after = kernel.get_kernel_source()
    assert worst_conflict(before, target, row_of_threads) > worst_conflict(after, target, row_of_threads) == left
    assert instructions(after) == instructions(before)
    check_results(kernel.emulate, swizzled)
    tvm.ir.assert_structural_equal(swizzle(swizzled), swizzled)
    return after


CASES = list(product(KERNELS, ("sm_80", "gfx942", "sm_90a")))
ALWAYS = [("transpose fp32", "gfx942"), ("raw mma", "sm_90a")]


@pytest.mark.parametrize(("name", "target"), sampled(CASES, ALWAYS))
def test_no_conflicts_are_left(name, target):
    source = check_swizzled(KERNELS[name](target), target, 32 if "transpose" in name else 1024)
    if "mma" in name and target != "gfx942":
        assert ("tma_load" if (name, target) == ("raw mma", "sm_90a") else "cp_async_gs<16>") in source


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "target"), one_in(2, [*((name, "sm_80") for name in KERNELS), ("raw mma", None)]))
def test_on_a_gpu(name, target):
    program = AutoSwizzle(target=target)(KERNELS[name](target))
    with torch.device("cuda"):
        check_results(tl_ext.compile(program, target), program)


@pytest.mark.exhaustive
def test_vectors_stay_whole_at_the_price_of_conflicts():
    program = mixed_transpose("sm_80")
    check_swizzled(program, "sm_80", left=4)
    assert "keeps its 16-byte pieces whole" in AutoSwizzle(target="sm_80").explain(program)[0]


def through(body, shape=(32, 32), scope="shared.dyn"):
    """Transposes a 32 x 32 matrix, if `body(A, B, tile, lane)` does."""

    @T.prim_func
    def main(A: T.Tensor((32, 32), F32), B: T.Tensor((32, 32), F32)):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared(shape, F32, scope=scope)
            body(A, B, tile, T.get_thread_binding())

    return main


def turning(place, also=lambda tile: None):
    @T.macro
    def body(A, B, tile, lane):
        for i in T.serial(32):
            tile[place(i, lane)] = A[i, lane]
        also(tile)
        for i in T.serial(32):
            B[i, lane] = tile[place(lane, i)]

    return body


SHAPES = {
    "flat": ((1024,), lambda i, j: (i * 32 + j,), "shared.dyn"),
    "three axes": ((32, 2, 16), lambda i, j: (i, j // 16, j % 16), "shared.dyn"),
    "wide": ((32, 96), lambda i, j: (i, j + 64), "shared.dyn"),
    "static": ((32, 32), lambda i, j: (i, j), "shared"),
}


@pytest.mark.parametrize("name", sampled([(name,) for name in SHAPES], [("flat",)]))
def test_other_shapes(name):
    shape, place, scope = SHAPES[name]
    program, swizzle = through(turning(place), shape, scope), AutoSwizzle(target="sm_80")
    assert swizzle.explain(program) == [
        "tile is swizzled, from 16.5 passes an access to 1; no bank conflicts are left."
    ]
    check_results(tl_ext.compile(swizzle(program), "sm_80").emulate, program)


def with_also(statement):
    return through(turning(lambda i, j: (i, j), statement))


@T.macro
def laid_out(tile):
    T.annotate_layout({tile: T.Layout((32, 32), lambda i, j: [i, j])})


@T.macro
def escaping(tile):
    T.call_extern("handle", "consume", T.access_ptr(tile[0, 0], "r", extent=1024))


@T.macro
def bare(tile):
    T.call_extern("handle", "consume", tile.data)


@T.macro
def viewed(tile):
    flat = T.reshape(tile, (1024,))
    flat[40] = 0


@T.macro
def scanned(tile):
    T.cumsum(tile, dim=1)


@T.macro
def overrun(tile):
    for i in T.serial(2):
        tile[0, i * 32 + T.get_thread_binding()] = 0


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: gemm("sm_80"), "T.gemm takes it"),
        (lambda: with_also(laid_out), "a layout already"),
        (lambda: with_also(escaping), "its address goes to consume"),
        (lambda: with_also(bare), "its address goes to"),
        (lambda: with_also(viewed), "a view"),
        (lambda: with_also(scanned), "T.cumsum takes it"),
        (lambda: with_also(overrun), "would change how it is accessed"),
        (lambda: through(turning(lambda i, j: (i, j)), (32, 33)), "no bank conflicts"),
    ],
)
def test_left_alone(make, why):
    program, swizzle = make(), AutoSwizzle(target="sm_80")
    assert isinstance(swizzle, tvm.transform.Pass)
    tvm.ir.assert_structural_equal(swizzle(program), program)
    assert all("is left alone" in sentence and why in sentence for sentence in swizzle.explain(program))
